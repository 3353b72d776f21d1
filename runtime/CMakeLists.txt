add_library(dictcomm_runtime OBJECT
  async.cpp communicator.cpp concat.cpp loading.cpp memory.cpp split.cpp state.cpp tensor_io.cpp)
target_link_libraries(dictcomm_runtime PUBLIC dictcomm_base)
add_subdirectory(core)
add_subdirectory(device)
add_subdirectory(collectives)
