find_path(DICTCOMM_NCCL_INCLUDE_DIR nccl.h HINTS ${DICTCOMM_CUDA_INCLUDE_DIR})
if(NOT DICTCOMM_NCCL_INCLUDE_DIR OR NOT DICTCOMM_CUDART_LIBRARY)
  message(STATUS "dictcomm: nccl.h or libcudart was not found, so dictcomm_gpu_bench is not built")
  return()
endif()

# It times the layers beneath the collectives too, which the shared library does not export.
add_executable(dictcomm_gpu_bench contenders.cpp main.cpp marks.cpp nccl.cpp rig.cpp)
target_include_directories(dictcomm_gpu_bench SYSTEM PRIVATE ${DICTCOMM_NCCL_INCLUDE_DIR})
target_link_libraries(dictcomm_gpu_bench PRIVATE
  dictcomm_workloads dictcomm_serialization dictcomm_transports dictcomm_runtime
  dictcomm_cuda_headers nlohmann_json::nlohmann_json ${DICTCOMM_CUDART_LIBRARY})
target_compile_options(dictcomm_gpu_bench PRIVATE ${DICTCOMM_COLD})  # the GPU does its work

if(DICTCOMM_BUILD_TESTS)
  add_test(NAME GpuBenchmark.GetsNoValueWrong COMMAND dictcomm_cli run -n 2 $<TARGET_FILE:dictcomm_gpu_bench>)
  set_tests_properties(GpuBenchmark.GetsNoValueWrong PROPERTIES
    LABELS device TIMEOUT 300 ENVIRONMENT UCX_NET_DEVICES=lo SKIP_REGULAR_EXPRESSION "as there is no GPU")
endif()
