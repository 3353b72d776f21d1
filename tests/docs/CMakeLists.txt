# The blocks are compiled by a test, so that a mistake in a page fails that test and not the build.
# They reach no code that other tests do not, so a build with sanitizers is spared them.
if(DICTCOMM_SANITIZE)
  return()
endif()

# Sets `name` to the flags for headers in `include_dirs` and the libraries that follow, quoted for the shell.
function(shell_flags name include_dirs)
  list(TRANSFORM include_dirs PREPEND -isystem OUTPUT_VARIABLE flags)
  foreach(library IN LISTS ARGN)
    cmake_path(GET library PARENT_PATH folder)
    list(APPEND flags ${library} -Wl,-rpath,${folder})
  endforeach()
  list(JOIN flags "' '" flags)
  set(${name} "'${flags}'" PARENT_SCOPE)
endfunction()

shell_flags(mpi_flags "${MPI_CXX_INCLUDE_DIRS}" ${MPI_CXX_LIBRARIES})
if(DICTCOMM_WITH_CUDA AND DICTCOMM_CUDART_LIBRARY)
  shell_flags(cuda_flags_for_docs ${DICTCOMM_CUDA_INCLUDE_DIR} ${DICTCOMM_CUDART_LIBRARY})
  find_path(DICTCOMM_NCCL_INCLUDE_DIR nccl.h HINTS ${DICTCOMM_CUDA_INCLUDE_DIR})
  find_library(DICTCOMM_NCCL_LIBRARY nccl HINTS ${DICTCOMM_NCCL_INCLUDE_DIR}/../lib)
  if(DICTCOMM_NCCL_INCLUDE_DIR AND DICTCOMM_NCCL_LIBRARY)
    shell_flags(nccl_flags ${DICTCOMM_NCCL_INCLUDE_DIR} ${DICTCOMM_NCCL_LIBRARY})
  endif()
endif()

file(GENERATE OUTPUT settings.sh CONTENT "\
root='${PROJECT_SOURCE_DIR}' launcher='$<TARGET_FILE:dictcomm_cli>' mpirun='${MPIEXEC_EXECUTABLE}'
compiler=('${CMAKE_CXX_COMPILER}' $<$<BOOL:${DICTCOMM_WERROR}>:-Werror> '-idirafter${cereal_dir}')
library=('$<TARGET_FILE:dictcomm>' '-Wl,-rpath,$<TARGET_FILE_DIR:dictcomm>')
mpi=(${mpi_flags}) cuda=(${cuda_flags_for_docs}) nccl=(${nccl_flags})
")

function(add_docs_test name step)
  add_test(NAME Docs.${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${step} ${CMAKE_CURRENT_BINARY_DIR})
  set_tests_properties(Docs.${name} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77 ${ARGN})
endfunction()

add_docs_test(LinksLeadSomewhere links)
add_docs_test(BlocksCompile compile FIXTURES_SETUP docs)
add_docs_test(PlainBlocksRun plain FIXTURES_REQUIRED docs)
add_docs_test(MpiBlocksRun mpi FIXTURES_REQUIRED docs)
add_docs_test(CudaBlocksRun cuda FIXTURES_REQUIRED docs)
if(DICTCOMM_WITH_CUDA)
  add_docs_test(CudaBlocksRunOnTheStandIn cuda FIXTURES_REQUIRED docs
    ENVIRONMENT_MODIFICATION ${DICTCOMM_ON_STAND_IN} FAIL_REGULAR_EXPRESSION "skipped: " SKIP_RETURN_CODE 255)
endif()
add_docs_test(NcclBlocksRun nccl FIXTURES_REQUIRED docs)
