add_executable(dictcomm_hosts_tests crossing_test.cpp fabric_test.cpp guest_test.cpp hosts_test.cpp)
target_include_directories(dictcomm_hosts_tests SYSTEM PRIVATE ${DICTCOMM_UCX_INCLUDE_DIR})
target_link_libraries(dictcomm_hosts_tests PRIVATE dictcomm dictcomm_test_support ${CMAKE_DL_LIBS})
target_precompile_headers(dictcomm_hosts_tests REUSE_FROM dictcomm_test_support)
add_dependencies(dictcomm_hosts_tests dictcomm_cli)
target_compile_definitions(dictcomm_hosts_tests PRIVATE
  CLI_PATH="$<TARGET_FILE:dictcomm_cli>"
  SELF_PATH="$<TARGET_FILE:dictcomm_hosts_tests>"
  MPIRUN_PATH="${MPIEXEC_EXECUTABLE}"
  $<$<AND:$<BOOL:${DICTCOMM_PMIX}>,$<BOOL:${DICTCOMM_PMIX_INCLUDE_DIR}>>:WITH_PMIX>)

# One process for each suite, as loading UCX takes longer than most of these tests.
add_test(NAME Guest COMMAND dictcomm_hosts_tests --gtest_filter=Guest*)
foreach(suite Hosts Crossing Crowd Fabric)
  add_test(NAME ${suite} COMMAND dictcomm_hosts_tests --gtest_filter=${suite}.*)
  set_tests_properties(${suite} PROPERTIES LABELS hosts SKIP_REGULAR_EXPRESSION "cannot make namespaces")
endforeach()
if(DICTCOMM_SANITIZE)
  # cma misleads the sanitizer in forked ranks (see tests/support/processes.cpp), and these tests need UCX_TLS unset.
  set_tests_properties(Hosts Crossing Crowd PROPERTIES ENVIRONMENT UCX_MODULES=^cma)
else()
  # Poisons freed memory inside UCX too, which no sanitizer of ours sees.
  set_tests_properties(Hosts PROPERTIES ENVIRONMENT "MALLOC_PERTURB_=165;GLIBC_TUNABLES=glibc.malloc.tcache_count=0")
endif()
set_tests_properties(Guest Hosts Crossing Crowd PROPERTIES TIMEOUT 300 PROCESSORS 2)

# A program of its own, as it counts what it sends by replacing a function of libc's.
if(NOT DICTCOMM_SANITIZE)
  add_executable(dictcomm_start_up_tests start_up_test.cpp)
  target_link_libraries(dictcomm_start_up_tests PRIVATE dictcomm dictcomm_test_support GTest::gtest_main)
  target_precompile_headers(dictcomm_start_up_tests REUSE_FROM dictcomm_test_support)
  add_test(NAME StartUp COMMAND dictcomm_start_up_tests --gtest_filter=*.MoreRanks*)
  add_test(NAME StartUp.soak COMMAND dictcomm_start_up_tests --gtest_filter=*.AThousand*)
  set_tests_properties(StartUp PROPERTIES LABELS long RUN_SERIAL ON SKIP_REGULAR_EXPRESSION "cannot make namespaces")
  set_tests_properties(StartUp.soak PROPERTIES LABELS soak RUN_SERIAL ON SKIP_REGULAR_EXPRESSION "cannot make namespaces")
endif()

add_test(NAME Outage COMMAND dictcomm_hosts_tests --gtest_filter=Outage.That*)
add_test(NAME Outage.soak COMMAND dictcomm_hosts_tests --gtest_filter=Outage.Of45*)
set_tests_properties(Outage PROPERTIES LABELS long SKIP_REGULAR_EXPRESSION "cannot make namespaces")
set_tests_properties(Outage.soak PROPERTIES LABELS soak SKIP_REGULAR_EXPRESSION "cannot make namespaces")
