add_library(dictcomm_transports OBJECT host.cpp
  control/link.cpp control/messages.cpp control/process.cpp control/watch.cpp device/gpu.cpp device/queue.cpp mapped/mapped_transport.cpp ucx/guest.cpp ucx/net_devices.cpp ucx/ucx_transport.cpp ucx/worker.cpp)
target_link_libraries(dictcomm_transports PUBLIC dictcomm_options ucx::ucp ucx::ucs Threads::Threads ${CMAKE_DL_LIBS})
# UCX keeps a pointer to our log handler, so the library must stay loaded.
target_link_options(dictcomm_transports INTERFACE LINKER:-z,nodelete)
add_subdirectory(bootstrap)

if(DICTCOMM_WITH_CUDA)
  target_sources(dictcomm_transports PRIVATE device/cuda.cpp device/cuda_kernels.cu)
  set_source_files_properties(device/cuda_kernels.cu PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
  # The static runtime finds the driver when it is first used, so the same binary runs on a machine without one.
  target_link_libraries(dictcomm_transports PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(dictcomm_transports PRIVATE device/no_cuda.cpp)
endif()

get_target_property(cold dictcomm_transports SOURCES)
list(FILTER cold INCLUDE REGEX "bootstrap/|control/|guest|net_devices")
set_property(SOURCE ${cold} APPEND PROPERTY COMPILE_OPTIONS ${DICTCOMM_COLD})
