# Sets DICTCOMM_WITH_CUDA. If it is on, dictcomm_cuda_headers has the toolkit's headers, and add_fat_binary() compiles
# kernels. Nothing of CUDA's is linked to the library, so CMake's CUDA language is not needed, but its variables count.

set(DICTCOMM_CUDA AUTO CACHE STRING "Build with CUDA: AUTO (if nvcc is found), ON or OFF")
set(DICTCOMM_WITH_CUDA OFF)
string(TOUPPER "${DICTCOMM_CUDA}" wanted)
if(NOT wanted)
  return()
endif()

foreach(chosen IN ITEMS "${CMAKE_CUDA_COMPILER}" "$ENV{CUDACXX}")
  if(chosen AND NOT DICTCOMM_NVCC)
    find_program(DICTCOMM_NVCC ${chosen} REQUIRED)
  endif()
endforeach()
# Sets `result` to its version, or to nothing unless that is 12 or later.
function(is_recent_nvcc result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(text MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12)
    set(${result} ${CMAKE_MATCH_1} PARENT_SCOPE)
  else()
    set(${result} "" PARENT_SCOPE)
  endif()
endfunction()
find_program(DICTCOMM_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_PATH
  PATHS /usr/local/cuda PATH_SUFFIXES bin)
is_recent_nvcc(cuda_version "${DICTCOMM_NVCC}")
if(NOT cuda_version AND pip_nvcc)
  set(DICTCOMM_NVCC ${pip_nvcc})
  set(CMAKE_CUDA_FLAGS "-allow-unsupported-compiler ${CMAKE_CUDA_FLAGS}")  # the user has chosen neither
  is_recent_nvcc(cuda_version "${DICTCOMM_NVCC}")
endif()
if(NOT cuda_version AND NOT wanted STREQUAL "AUTO")
  message(FATAL_ERROR "DICTCOMM_CUDA is ${DICTCOMM_CUDA}, but no nvcc of CUDA 12 or later was found; put one on PATH")
elseif(NOT cuda_version)
  message(STATUS "dictcomm: building without CUDA, as no nvcc of CUDA 12 or later was found")
  return()
endif()
set(DICTCOMM_WITH_CUDA ON)
string(REGEX MATCH "^[0-9]+" DICTCOMM_CUDA_MAJOR ${cuda_version})

# Toolkits, distributions, conda and pip each lay the files out differently, and only nvcc knows how.
execute_process(COMMAND ${DICTCOMM_NVCC} --dryrun -E -x cu /dev/null ERROR_VARIABLE plan)
string(REGEX MATCH "INCLUDES=\"-I([^\"]+)\"" found "${plan}")
find_path(DICTCOMM_CUDA_INCLUDE_DIR cuda.h HINTS "${CMAKE_MATCH_1}" REQUIRED)
add_library(dictcomm_cuda_headers INTERFACE)
target_include_directories(dictcomm_cuda_headers SYSTEM INTERFACE ${DICTCOMM_CUDA_INCLUDE_DIR})
# For tests and benchmarks, which use the GPU as a program would.
find_library(DICTCOMM_CUDART_LIBRARY NAMES cudart libcudart.so.${DICTCOMM_CUDA_MAJOR}
  HINTS ${DICTCOMM_CUDA_INCLUDE_DIR}/.. PATH_SUFFIXES lib lib64)

if(DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
elseif(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(architectures $ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPUs to compile for")
# Code for 8.0 also runs on 8.6 to 8.9, and that for 10.0 on 10.3. Any other GPU compiles the first entry's PTX.
elseif(cuda_version VERSION_LESS 12.8)
  set(architectures 70 80-real 90-real)
elseif(cuda_version VERSION_LESS 13)
  set(architectures 70 80-real 90-real 100-real 120-real)
else()
  set(architectures 75 80-real 90-real 100-real 110-real 120-real)
endif()

# Without -fmad=false the GPU would fuse multiplications and additions, and give other bits than the host.
set(cuda_flags -std=c++20 -fmad=false --expt-relaxed-constexpr -Wno-deprecated-gpu-targets --threads=0)
foreach(architecture IN LISTS architectures)
  if(NOT architecture MATCHES "^([0-9]+[af]?)(-real|-virtual)?$")
    list(APPEND cuda_flags -arch=${architecture})  # native, all or all-major
    continue()
  endif()
  if(NOT CMAKE_MATCH_2 STREQUAL "-virtual")
    list(APPEND cuda_flags -gencode=arch=compute_${CMAKE_MATCH_1},code=sm_${CMAKE_MATCH_1})
  endif()
  if(NOT CMAKE_MATCH_2 STREQUAL "-real")
    list(APPEND cuda_flags -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
  endif()
endforeach()
if(CMAKE_CUDA_HOST_COMPILER OR DEFINED ENV{CUDAHOSTCXX})
  list(APPEND cuda_flags "-ccbin=$<IF:$<BOOL:${CMAKE_CUDA_HOST_COMPILER}>,${CMAKE_CUDA_HOST_COMPILER},$ENV{CUDAHOSTCXX}>")
endif()
if(DICTCOMM_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings)
endif()
separate_arguments(given_flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
list(APPEND cuda_flags ${given_flags})

function(add_fat_binary output source)
  add_custom_command(OUTPUT ${output} DEPENDS ${source} DEPFILE ${output}.d VERBATIM
    COMMAND ${DICTCOMM_NVCC} -fatbin ${cuda_flags} -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
      -MD -MF ${output}.d -o ${output} ${source})
endfunction()
