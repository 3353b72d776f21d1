add_executable(dictcomm_test_job job.cpp)
target_link_libraries(dictcomm_test_job PRIVATE dictcomm_options dictcomm MPI::MPI_CXX)
target_compile_options(dictcomm_test_job PRIVATE -O0)

add_executable(dictcomm_cli_tests doctor_test.cpp launch_test.cpp run_test.cpp)
add_dependencies(dictcomm_cli_tests dictcomm_cli dictcomm_test_job)
target_link_libraries(dictcomm_cli_tests PRIVATE dictcomm_doctor_report GTest::gtest_main)
target_compile_options(dictcomm_cli_tests PRIVATE -O0)
target_compile_definitions(dictcomm_cli_tests PRIVATE
  CLI_PATH="$<TARGET_FILE:dictcomm_cli>"
  JOB_PATH="$<TARGET_FILE:dictcomm_test_job>"
  MPIRUN_PATH="${MPIEXEC_EXECUTABLE}"
  PROJECT_VERSION="${PROJECT_VERSION}")
gtest_discover_tests(dictcomm_cli_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)

add_executable(dictcomm_simulated_doctor doctor_faults.cpp)
target_link_libraries(dictcomm_simulated_doctor PRIVATE
  dictcomm_doctor_objects dictcomm_serialization dictcomm_transports dictcomm_runtime dictcomm_simulated_device)
target_link_options(dictcomm_simulated_doctor PRIVATE LINKER:--wrap=ucp_tag_send_nbx)

foreach(case Alone SharedMemory Tcp ConnectingFails SoundDevices DamagedLink DamagedHostData)
  add_test(NAME DoctorRuns.${case} COMMAND ${CMAKE_COMMAND} -DCASE=${case} -DCLI=$<TARGET_FILE:dictcomm_cli>
    -DSIMULATED=$<TARGET_FILE:dictcomm_simulated_doctor> -P ${CMAKE_CURRENT_SOURCE_DIR}/doctor_runs.cmake)
  set_tests_properties(DoctorRuns.${case} PROPERTIES TIMEOUT 300)
endforeach()
set_tests_properties(DoctorRuns.SoundDevices DoctorRuns.DamagedLink PROPERTIES LABELS device)
