# For programs that link the object libraries, as the shared one hides use_platform().
add_library(dictcomm_simulated_device STATIC simulated_device.cpp watched_platform.cpp)
target_link_libraries(dictcomm_simulated_device PUBLIC dictcomm_options)
target_compile_options(dictcomm_simulated_device PRIVATE -O1)

# Every rank runs the whole of this program. By hand: DICTCOMM_TEST_DEVICE=cuda dictcomm run -n 2 dictcomm_device_tests
add_executable(dictcomm_device_tests
  collectives_test.cpp device_world.cpp faults_test.cpp tensors_test.cpp ../runtime/reference.cpp ../runtime/world.cpp)
target_link_libraries(dictcomm_device_tests PRIVATE
  dictcomm_serialization dictcomm_transports dictcomm_runtime dictcomm_simulated_device dictcomm_test_support)
target_precompile_headers(dictcomm_device_tests REUSE_FROM dictcomm_test_support)
add_dependencies(dictcomm_device_tests dictcomm_cli)

foreach(ranks 1 2 3)
  foreach(device simulated cuda)
    add_test(NAME Device.${device}.${ranks} COMMAND dictcomm_cli run -n ${ranks} --
      $<TARGET_FILE:dictcomm_device_tests> --gtest_brief=1)
    set_tests_properties(Device.${device}.${ranks} PROPERTIES LABELS device PROCESSORS ${ranks} TIMEOUT 300
      ENVIRONMENT "DICTCOMM_TEST_DEVICE=${device};UCX_NET_DEVICES=lo;DICTCOMM_TIMEOUT=60s")
  endforeach()
  set_tests_properties(Device.cuda.${ranks} PROPERTIES SKIP_REGULAR_EXPRESSION "No GPU to test" RESOURCE_LOCK gpu)
endforeach()
