add_library(dictcomm_runtime OBJECT
  async.cpp communicator.cpp concat.cpp connect.cpp loading.cpp recovery.cpp state.cpp)
target_link_libraries(dictcomm_runtime PUBLIC dictcomm_base)
add_subdirectory(core)
add_subdirectory(device)
add_subdirectory(collectives)
