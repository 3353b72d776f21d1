target_sources(dictcomm_bootstrap_tests PRIVATE placement_test.cpp)

add_executable(dictcomm_launcher_job job.cpp)
target_link_libraries(dictcomm_launcher_job PRIVATE dictcomm_options dictcomm MPI::MPI_CXX)
target_compile_options(dictcomm_launcher_job PRIVATE -O0)
add_dependencies(dictcomm_launcher_job dictcomm_cli)

# launch.sh builds the job again for each other MPI.
set(flags -std=c++20 -I${PROJECT_SOURCE_DIR}/include
  -idirafter$<TARGET_PROPERTY:cereal::cereal,INTERFACE_INCLUDE_DIRECTORIES> $<TARGET_FILE:dictcomm>
  -Wl,-rpath,$<TARGET_FILE_DIR:dictcomm> -Wl,--allow-shlib-undefined)
if(DICTCOMM_SANITIZE)
  list(APPEND flags -fsanitize=${DICTCOMM_SANITIZE})
endif()
set(variables JOB=$<TARGET_FILE:dictcomm_launcher_job> CLI=$<TARGET_FILE:dictcomm_cli>
  MPIRUN=${MPIEXEC_EXECUTABLE} CXX=${CMAKE_CXX_COMPILER}
  DEPS=${PROJECT_SOURCE_DIR}/.deps HAS_PMIX=$<AND:$<BOOL:${DICTCOMM_PMIX}>,$<BOOL:${DICTCOMM_PMIX_INCLUDE_DIR}>>)

set(with_further_packages OpenMpi4 OpenMpi5 Mpich MpichPort MpichHosts Torchrun TorchrunHosts Srun)
foreach(case Variables Nested MpiHeader Pmix ${with_further_packages})
  add_test(NAME Launchers.${case} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/launch.sh ${case} ${flags})
  set_tests_properties(Launchers.${case} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77 ENVIRONMENT "${variables}")
  if(case IN_LIST with_further_packages)
    set_tests_properties(Launchers.${case} PROPERTIES LABELS launchers)
  endif()
endforeach()
