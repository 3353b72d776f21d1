# Finds what is installed, and downloads nothing. `./dev build` gets what is missing.

find_package(Threads REQUIRED)
find_package(cereal REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

# The public headers include Cereal. Unless the compiler finds it unaided, users get a folder that holds nothing else:
# the one that it came from might put another MPI's mpi.h on their include path.
get_target_property(cereal_dir cereal::cereal INTERFACE_INCLUDE_DIRECTORIES)
set(foreign_cereal "")
if(NOT cereal_dir IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  set(foreign_cereal ${cereal_dir}/cereal)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/third_party)
  file(CREATE_LINK ${foreign_cereal} ${PROJECT_BINARY_DIR}/third_party/cereal SYMBOLIC)
endif()

# UCX and xxHash are found by their files, as not every distribution ships a CMake package for them.
find_path(DICTCOMM_UCX_INCLUDE_DIR ucp/api/ucp.h REQUIRED)
foreach(part ucp ucs)
  string(TOUPPER ${part} PART)
  find_library(DICTCOMM_${PART}_LIBRARY ${part} HINTS ${DICTCOMM_UCX_INCLUDE_DIR}/../lib REQUIRED)
  if(NOT TARGET ucx::${part})
    add_library(ucx::${part} UNKNOWN IMPORTED)
    set_target_properties(ucx::${part} PROPERTIES
      IMPORTED_LOCATION ${DICTCOMM_${PART}_LIBRARY}
      INTERFACE_INCLUDE_DIRECTORIES ${DICTCOMM_UCX_INCLUDE_DIR})
  endif()
endforeach()

find_path(DICTCOMM_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
add_library(dictcomm_xxhash INTERFACE)
target_include_directories(dictcomm_xxhash SYSTEM INTERFACE ${DICTCOMM_XXHASH_INCLUDE_DIR})

if(DICTCOMM_BUILD_TESTS)
  find_package(GTest REQUIRED)
endif()
if(DICTCOMM_BUILD_BENCH)
  find_package(benchmark REQUIRED)
endif()
if(DICTCOMM_BUILD_TESTS OR DICTCOMM_BUILD_BENCH)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
endif()
