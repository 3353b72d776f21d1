# Only for a build by pip, which should need nothing but a compiler: finds the nvcc of NVIDIA's wheels, and gets the
# header-only libraries that are missing.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(OUTPUT_VARIABLE pip_nvcc OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET COMMAND ${Python_EXECUTABLE} -c
  "import importlib.metadata as m; print(*(f.locate() for f in m.files('nvidia-cuda-nvcc') if f.name == 'nvcc'))")

find_package(cereal QUIET)
find_package(fmt 9 QUIET)
find_package(CLI11 2.1 QUIET)
find_package(nlohmann_json 3.10 QUIET)
find_path(DICTCOMM_XXHASH_INCLUDE_DIR xxhash.h)
find_path(DICTCOMM_DLPACK_INCLUDE_DIR dlpack/dlpack.h)

set(found cereal_FOUND fmt_FOUND CLI11_FOUND nlohmann_json_FOUND DICTCOMM_XXHASH_INCLUDE_DIR DICTCOMM_DLPACK_INCLUDE_DIR)
set(specs "cereal 1.3.*" "fmt 12.*" "cli11 2.*" "nlohmann_json 3.*" "xxhash 0.8.*" "dlpack 1.*")
set(missing "")
foreach(variable spec IN ZIP_LISTS found specs)
  if(NOT ${variable})
    list(APPEND missing ${spec})
  endif()
endforeach()
if(NOT missing)
  return()
endif()

message(STATUS "dictcomm: getting from conda-forge: ${missing}")
execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/python/fetch_headers.py
  ${PROJECT_BINARY_DIR}/headers ${missing} TIMEOUT 600 RESULT_VARIABLE failure)
if(failure)
  message(FATAL_ERROR "These headers are missing, and conda-forge could not supply them: ${missing}. Install them, as "
    "by `apt-get install libcereal-dev libfmt-dev libcli11-dev nlohmann-json3-dev libxxhash-dev libdlpack-dev`, "
    "and try again.")
endif()
list(APPEND CMAKE_PREFIX_PATH ${PROJECT_BINARY_DIR}/headers)
