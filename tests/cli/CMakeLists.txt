add_executable(dictcomm_test_job job.cpp)
target_link_libraries(dictcomm_test_job PRIVATE dictcomm_options dictcomm MPI::MPI_CXX)
target_compile_options(dictcomm_test_job PRIVATE -O0)

add_executable(dictcomm_cli_tests doctor_test.cpp launch_test.cpp output_test.cpp run_test.cpp)
add_dependencies(dictcomm_cli_tests dictcomm_cli dictcomm_test_job)
target_link_libraries(dictcomm_cli_tests PRIVATE dictcomm_doctor_report GTest::gtest_main)
target_compile_options(dictcomm_cli_tests PRIVATE -O0)
target_compile_definitions(dictcomm_cli_tests PRIVATE
  CLI_PATH="$<TARGET_FILE:dictcomm_cli>"
  JOB_PATH="$<TARGET_FILE:dictcomm_test_job>"
  MPIRUN_PATH="${MPIEXEC_EXECUTABLE}"
  PROJECT_VERSION="${PROJECT_VERSION}")
gtest_discover_tests(dictcomm_cli_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)

add_executable(dictcomm_spoiled_doctor doctor_faults.cpp)
target_link_libraries(dictcomm_spoiled_doctor PRIVATE
  dictcomm_doctor_objects dictcomm_serialization dictcomm_transports dictcomm_runtime)
target_link_options(dictcomm_spoiled_doctor PRIVATE LINKER:--wrap=ucp_tag_send_nbx)

function(add_doctor_test case)
  add_test(NAME DoctorRuns.${case} COMMAND ${CMAKE_COMMAND} -DCASE=${case} -DCLI=$<TARGET_FILE:dictcomm_cli>
    -DSPOILED=$<TARGET_FILE:dictcomm_spoiled_doctor> -P ${CMAKE_CURRENT_SOURCE_DIR}/doctor_runs.cmake)
  set_tests_properties(DoctorRuns.${case} PROPERTIES TIMEOUT 300 ${ARGN})
endfunction()

foreach(case Alone SharedMemory Tcp ConnectingFails DamagedHostData)
  add_doctor_test(${case})
endforeach()
if(DICTCOMM_UCX_HAS_CUDA)
  foreach(case SoundDevices DamagedLink)
    add_doctor_test(${case} LABELS device ENVIRONMENT_MODIFICATION ${DICTCOMM_ON_STAND_IN})
  endforeach()
endif()
