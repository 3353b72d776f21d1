target_sources(dictcomm_runtime PRIVATE
  call.cpp
  call_queue.cpp
  deadline.cpp
  deadlock.cpp
  group.cpp
  hosts.cpp
  join.cpp
  journal.cpp
  neighbours.cpp
  regrouping.cpp
  schedule.cpp
  split.cpp
  subtrees.cpp
  trace_file.cpp
  world.cpp)
target_link_libraries(dictcomm_runtime PRIVATE nlohmann_json::nlohmann_json)
set_property(SOURCE journal.cpp regrouping.cpp TARGET_DIRECTORY dictcomm_runtime PROPERTY COMPILE_OPTIONS ${DICTCOMM_COLD})
