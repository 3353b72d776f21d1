target_sources(dictcomm_runtime PRIVATE
  broadcast_in_place.cpp
  exchange.cpp
  exchange_devices.cpp
  exchange_limits.cpp
  gather_objects.cpp
  outline.cpp
  parts.cpp
  reduce/all_reduce.cpp
  reduce/contributions.cpp
  reduce/device_mover.cpp
  reduce/device_results.cpp
  reduce/device_room.cpp
  reduce/finish_numbers.cpp
  reduce/flatten.cpp
  reduce/flatten_elements.cpp
  reduce/flatten_ties.cpp
  reduce/fused_sum.cpp
  reduce/host_mover.cpp
  reduce/kernels.cpp
  reduce/key_table.cpp
  reduce/merge.cpp
  reduce/number.cpp
  reduce/outcome.cpp
  reduce/overlap.cpp
  reduce/partial.cpp
  reduce/plan.cpp
  reduce/reduce_scatter.cpp
  reduce/reduce_schedule.cpp
  reduce/rejections.cpp
  reduce/result_builder.cpp
  reduce/rule_check.cpp
  reduce/tensor_job.cpp
  reduce/tensor_reducer.cpp
  schema.cpp
  slices.cpp
  spread.cpp)
# Otherwise their speed changes by a tenth with where the linker puts them.
set_property(SOURCE reduce/fused_sum.cpp reduce/kernels.cpp TARGET_DIRECTORY dictcomm_runtime
  APPEND PROPERTY COMPILE_OPTIONS -falign-loops=64)
