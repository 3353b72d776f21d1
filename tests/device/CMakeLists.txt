if(NOT DICTCOMM_WITH_CUDA)
  return()
endif()

# Every rank runs the whole of this program. By hand: dictcomm run -n 2 dictcomm_device_tests
add_executable(dictcomm_device_tests
  collectives_test.cpp costs_test.cpp device_world.cpp faults_test.cpp memory_test.cpp neighbour_test.cpp
  paths_test.cpp tensors_test.cpp)
target_link_libraries(dictcomm_device_tests PRIVATE dictcomm_serialization dictcomm_transports dictcomm_runtime
  dictcomm_cuda_headers dictcomm_test_world)
add_dependencies(dictcomm_device_tests dictcomm_cli dictcomm_stand_in)

set(environment UCX_NET_DEVICES=lo DICTCOMM_TIMEOUT=60s)
if(DICTCOMM_UCX_HAS_CUDA)
  list(APPEND environment DICTCOMM_TEST_DIRECT=1)  # a test that would skip for want of a direct path fails instead
endif()

# add_device_test(NAME DEVICE RANKS FILTER [VARIABLE=VALUE...])
function(add_device_test name device ranks filter)
  add_test(NAME Device.${name} COMMAND dictcomm_cli run -n ${ranks} --
    $<TARGET_FILE:dictcomm_device_tests> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(Device.${name} PROPERTIES LABELS device PROCESSORS ${ranks} TIMEOUT 300
    ENVIRONMENT "DICTCOMM_TEST_DEVICE=${device};${environment};${ARGN}")
  if(device STREQUAL "cuda")
    set_tests_properties(Device.${name} PROPERTIES SKIP_REGULAR_EXPRESSION "No GPU to test" RESOURCE_LOCK gpu)
  else()
    set_tests_properties(Device.${name} PROPERTIES ENVIRONMENT_MODIFICATION ${DICTCOMM_ON_STAND_IN})
  endif()
endfunction()

set(slow Costs.ALarge*:*StrikesOnlyKernels*)
foreach(ranks 1 2 3)
  add_device_test(stand_in.${ranks} stand-in ${ranks} -${slow})
  add_device_test(cuda.${ranks} cuda ${ranks} *)
endforeach()
add_device_test(stand_in.2.slow stand-in 2 ${slow})
add_device_test(stand_in.3.slow stand-in 3 ${slow})
set_property(TEST Device.stand_in.3 Device.stand_in.2.slow Device.stand_in.3.slow APPEND PROPERTY LABELS long)
# Hosts that differ in name alone, so that device data takes the steps between hosts, over the same links.
add_test(NAME Device.stand_in.hosts COMMAND dictcomm_cli run -n 4 -- ${PROJECT_SOURCE_DIR}/tests/hosts/named.sh 0,1,0,1
  $<TARGET_FILE:dictcomm_device_tests> --gtest_brief=1 --gtest_filter=Routes*/Direct:Routes*/Tcp)
set_tests_properties(Device.stand_in.hosts PROPERTIES LABELS "device;long" PROCESSORS 4 TIMEOUT 300
  ENVIRONMENT "DICTCOMM_TEST_DEVICE=stand-in;${environment}" ENVIRONMENT_MODIFICATION ${DICTCOMM_ON_STAND_IN}
  SKIP_REGULAR_EXPRESSION "cannot make namespaces")
# A driver with no memory pools, and no event for a whole context.
add_device_test(stand_in.old_driver stand-in 2
  DeviceTensor.*:DeviceStreams.*:Neighbour.*:Results.*:*AnotherStream*/Direct-*ACaptureOnAnother*
  STAND_IN_DRIVER=12000)

# These need processes in which CUDA has not started, so each test forks its own ranks.
add_executable(dictcomm_device_start_tests start_test.cpp)
target_link_libraries(dictcomm_device_start_tests PRIVATE
  dictcomm dictcomm_cuda_headers dictcomm_test_support GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(dictcomm_device_start_tests dictcomm_stand_in)
foreach(target dictcomm_device_tests dictcomm_device_start_tests)
  target_precompile_headers(${target} REUSE_FROM dictcomm_test_support)
endforeach()

function(add_start_test suite)
  add_test(NAME Device.${suite} COMMAND dictcomm_device_start_tests --gtest_filter=${suite}.*)
  set_tests_properties(Device.${suite} PROPERTIES LABELS device TIMEOUT 300
    ENVIRONMENT "${environment}" ENVIRONMENT_MODIFICATION "${DICTCOMM_ON_STAND_IN};${ARGN}")
endfunction()

add_start_test(Start)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  add_start_test(DefaultBuild)
endif()
if(DICTCOMM_UCX_HAS_CUDA)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/broken/libcudart.so.${DICTCOMM_CUDA_MAJOR} "")
  add_start_test(WithoutRuntime LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}/broken)
endif()
