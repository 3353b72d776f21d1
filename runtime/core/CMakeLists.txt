target_sources(dictcomm_runtime PRIVATE
  call.cpp
  call_queue.cpp
  deadline.cpp
  group.cpp
  journal.cpp
  schedule.cpp
  trace_file.cpp
  world.cpp)
