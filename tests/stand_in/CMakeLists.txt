# With this folder first on LD_LIBRARY_PATH, an unchanged program finds four CUDA devices.
set(folder ${PROJECT_BINARY_DIR}/stand-in)
set(DICTCOMM_ON_STAND_IN LD_LIBRARY_PATH=path_list_prepend:${folder} CACHE INTERNAL "")
cmake_path(GET DICTCOMM_UCP_LIBRARY PARENT_PATH ucx_dir)
if(EXISTS ${ucx_dir}/ucx/libuct_cuda.so.0)
  set(DICTCOMM_UCX_HAS_CUDA ON PARENT_SCOPE)
endif()

function(add_stand_in name version exports)
  set(target dictcomm_stand_in_${name})
  add_library(${target} SHARED ${ARGN})
  target_link_libraries(${target} PRIVATE dictcomm_options dictcomm_cuda_headers ${CMAKE_DL_LIBS})
  target_compile_options(${target} PRIVATE -O1)
  file(CONFIGURE OUTPUT ${name}.map CONTENT "@exports@\n" @ONLY)
  target_link_options(${target} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} SOVERSION ${version} LIBRARY_OUTPUT_DIRECTORY ${folder} CXX_VISIBILITY_PRESET default)
  add_dependencies(dictcomm_stand_in ${target})
endfunction()

add_custom_target(dictcomm_stand_in)
add_stand_in(cuda 1 "{ global: cu*; dictcomm_stand_in; local: *; };"
  contexts.cpp kernels.cpp memory.cpp streams.cpp unsupported.cpp)
add_stand_in(cudart ${DICTCOMM_CUDA_MAJOR} "libcudart.so.${DICTCOMM_CUDA_MAJOR} { global: cuda*; local: *; };" runtime.cpp)
add_stand_in(nvidia-ml 1 "{ global: nvml*; local: *; };" nvml.cpp)
target_link_libraries(dictcomm_stand_in_cudart PRIVATE dictcomm_stand_in_cuda)
