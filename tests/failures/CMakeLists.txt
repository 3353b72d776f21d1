add_executable(dictcomm_failure_tests
  failures_test.cpp finished_test.cpp interruption_test.cpp marks_test.cpp transfers_test.cpp)
target_link_libraries(dictcomm_failure_tests PRIVATE dictcomm dictcomm_test_support GTest::gtest_main)
target_precompile_headers(dictcomm_failure_tests REUSE_FROM dictcomm_test_support)

add_test(NAME Failures COMMAND dictcomm_failure_tests --gtest_filter=Failures.*:Interruption.*)
add_test(NAME Failures.transfers COMMAND dictcomm_failure_tests --gtest_filter=Deadlocks.*:Transfers.*)
add_test(NAME Failures.transfers.tcp COMMAND dictcomm_failure_tests --gtest_filter=Deadlocks.*:Transfers.*)
set_tests_properties(Failures.transfers PROPERTIES ENVIRONMENT UCX_NET_DEVICES=lo)
set_tests_properties(Failures.transfers.tcp PROPERTIES
  ENVIRONMENT "UCX_NET_DEVICES=lo;UCX_TLS=tcp;DICTCOMM_DIRECT_RANKS=1" LABELS long)
add_test(NAME Finished COMMAND dictcomm_failure_tests --gtest_filter=Finished.*)
add_test(NAME Finished.long COMMAND dictcomm_failure_tests --gtest_filter=FinishedAtScale.*)
add_test(NAME Failures.delays COMMAND dictcomm_failure_tests --gtest_filter=Delays.*)
add_test(NAME Failures.marks COMMAND dictcomm_failure_tests --gtest_filter=Rounds.*:Measured.*)
set_tests_properties(Finished.long PROPERTIES LABELS long)
if(NOT DICTCOMM_SANITIZE)  # the sanitizers' stage runs no long tests, and should see these
  set_tests_properties(Failures.delays Failures.marks PROPERTIES LABELS long)
endif()
add_test(NAME Failures.soak.chaos COMMAND dictcomm_failure_tests --gtest_filter=Rounds.OfChaos*)
add_test(NAME Failures.soak.exits COMMAND dictcomm_failure_tests --gtest_filter=Rounds.OfExits*)
set_tests_properties(Failures.soak.chaos Failures.soak.exits PROPERTIES
  ENVIRONMENT DICTCOMM_TEST_ROUNDS=1000 LABELS soak RUN_SERIAL ON)

add_executable(dictcomm_detector_tests detector_test.cpp)
target_link_libraries(dictcomm_detector_tests PRIVATE dictcomm_options dictcomm_transports GTest::gtest_main)
target_compile_options(dictcomm_detector_tests PRIVATE -O0)
add_test(NAME Detector COMMAND dictcomm_detector_tests)
set_tests_properties(Detector PROPERTIES LABELS threads TIMEOUT 120)

add_executable(dictcomm_threads_tests threads_test.cpp)
target_link_libraries(dictcomm_threads_tests PRIVATE dictcomm dictcomm_test_support GTest::gtest_main)
target_precompile_headers(dictcomm_threads_tests REUSE_FROM dictcomm_test_support)
add_test(NAME Threads COMMAND dictcomm_threads_tests)
set_tests_properties(Threads PROPERTIES LABELS threads TIMEOUT 300)
if(DICTCOMM_SANITIZE STREQUAL "thread")
  # UCX's hook on madvise runs as a thread ends, and enters a ThreadSanitizer that has already forgotten that thread.
  set_property(TEST Detector Threads APPEND PROPERTY ENVIRONMENT UCX_MEM_EVENTS=no TSAN_OPTIONS=halt_on_error=1)
endif()
