add_library(dictcomm_runtime OBJECT
  async.cpp call.cpp call_queue.cpp communicator.cpp concat.cpp deadline.cpp exchange.cpp gather.cpp gather_objects.cpp
  journal.cpp memory.cpp overwrite.cpp schedule.cpp schema.cpp split.cpp state.cpp tensor_io.cpp trace_file.cpp world.cpp
  device/device_link.cpp device/devices.cpp device/direct_link.cpp device/probe.cpp device/staging.cpp
  device/tensor_moves.cpp reduce/device_reduce.cpp reduce/device_results.cpp reduce/device_room.cpp
  reduce/all_reduce.cpp reduce/flat_reduce.cpp reduce/fused_sum.cpp reduce/uniform_reduce.cpp reduce/kernels.cpp reduce/key_table.cpp reduce/ledger.cpp reduce/number.cpp reduce/overlap.cpp
  reduce/reduce_scatter.cpp reduce/result_builder.cpp reduce/rule_check.cpp reduce/survey.cpp reduce/tally.cpp reduce/tensor_job.cpp)
target_link_libraries(dictcomm_runtime PUBLIC dictcomm_options cereal::cereal)
