add_library(dictcomm_transports OBJECT
  membership/failure_detector.cpp membership/heartbeat.cpp membership/link.cpp membership/membership.cpp
  membership/messages.cpp membership/roll_call.cpp membership/socket_detector.cpp membership/view.cpp
  cuda/deferred_frees.cpp cuda/gpu.cpp cuda/pinned_probe.cpp cuda/queue.cpp
  router.cpp ucx/choices.cpp ucx/cuda_module.cpp ucx/defaults.cpp ucx/exit_gate.cpp ucx/guest.cpp
  ucx/net_devices.cpp ucx/ucx_transport.cpp ucx/worker.cpp)
target_link_libraries(dictcomm_transports PUBLIC dictcomm_base ucx::ucp ucx::ucs Threads::Threads ${CMAKE_DL_LIBS})
# UCX keeps a pointer to our log handler, so the library must stay loaded.
target_link_options(dictcomm_transports INTERFACE LINKER:-z,nodelete)
add_subdirectory(bootstrap)

if(DICTCOMM_WITH_CUDA)
  set(kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  add_fat_binary(${kernels} ${CMAKE_CURRENT_SOURCE_DIR}/cuda/cuda_kernels.cu)
  add_library(dictcomm_cuda STATIC cuda/cuda.cpp ${kernels})
  set_source_files_properties(cuda/cuda.cpp PROPERTIES
    OBJECT_DEPENDS ${kernels} COMPILE_DEFINITIONS DICTCOMM_KERNELS="${kernels}")
  target_link_libraries(dictcomm_cuda PRIVATE dictcomm_options dictcomm_cuda_headers)
else()
  add_library(dictcomm_cuda STATIC cuda/no_cuda.cpp)
  target_link_libraries(dictcomm_cuda PRIVATE dictcomm_options)
endif()
# A target of its own, so that nothing else waits for nvcc.
target_link_libraries(dictcomm_transports INTERFACE dictcomm_cuda)

get_target_property(cold dictcomm_transports SOURCES)
list(FILTER cold INCLUDE REGEX "bootstrap/|membership/|choices|cuda_module|defaults|guest|net_devices")
set_property(SOURCE ${cold} APPEND PROPERTY COMPILE_OPTIONS ${DICTCOMM_COLD})
