add_executable(dictcomm_bootstrap_tests
  limits_test.cpp meeting_test.cpp rendezvous_test.cpp settings_test.cpp tree_test.cpp)
target_link_libraries(dictcomm_bootstrap_tests PRIVATE dictcomm_options dictcomm_transports GTest::gtest_main)
target_compile_options(dictcomm_bootstrap_tests PRIVATE -O0)

# In groups, since loading UCX takes longer than most of these tests do.
set(large *.AllOfATree*:*.ALargeWorld*)
add_test(NAME Bootstrap.Rendezvous COMMAND dictcomm_bootstrap_tests --gtest_filter=*/Rendezvous.*:Meeting.*-${large})
add_test(NAME Bootstrap.Tree COMMAND dictcomm_bootstrap_tests --gtest_filter=${large})
set_tests_properties(Bootstrap.Tree PROPERTIES LABELS long TIMEOUT 600)
add_test(NAME Bootstrap.Settings COMMAND dictcomm_bootstrap_tests --gtest_filter=-*/Rendezvous.*:Meeting.*)
set_tests_properties(Bootstrap.Rendezvous Bootstrap.Settings PROPERTIES TIMEOUT 600)

add_executable(dictcomm_world_tests shared_worker_test.cpp world_test.cpp)
target_link_libraries(dictcomm_world_tests
  PRIVATE dictcomm_serialization dictcomm_transports dictcomm_runtime dictcomm_test_support GTest::gtest_main)
target_link_options(dictcomm_world_tests PRIVATE LINKER:--wrap=accept4 LINKER:--wrap=ucp_worker_create)
target_precompile_headers(dictcomm_world_tests REUSE_FROM dictcomm_test_support)
add_test(NAME Bootstrap.World COMMAND dictcomm_world_tests)
