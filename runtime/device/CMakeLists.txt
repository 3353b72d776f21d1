target_sources(dictcomm_runtime PRIVATE
  device_link.cpp
  devices.cpp
  direct_link.cpp
  memory.cpp
  peer_arenas.cpp
  probe.cpp
  staging.cpp
  tensor_io.cpp
  tensor_moves.cpp)
