target_sources(dictcomm_runtime PRIVATE
  device_link.cpp
  devices.cpp
  direct_link.cpp
  probe.cpp
  staging.cpp
  tensor_moves.cpp)
