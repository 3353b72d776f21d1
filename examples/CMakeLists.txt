add_executable(dictcomm_demo demo.cpp)
target_link_libraries(dictcomm_demo PRIVATE dictcomm dictcomm_options)

if(DICTCOMM_BUILD_TESTS)
  foreach(ranks 1 4 5)
    add_test(NAME Demo.${ranks} COMMAND ${CMAKE_COMMAND} -DLAUNCHER=$<TARGET_FILE:dictcomm_cli> -DRANKS=${ranks}
      -DDEMO=$<TARGET_FILE:dictcomm_demo> -P ${CMAKE_CURRENT_SOURCE_DIR}/check_demo.cmake)
    set_tests_properties(Demo.${ranks} PROPERTIES ENVIRONMENT "UCX_NET_DEVICES=lo;DICTCOMM_TIMEOUT=30s" TIMEOUT 120)
  endforeach()
  if(DICTCOMM_WITH_CUDA)
    set_tests_properties(Demo.4 PROPERTIES LABELS device ENVIRONMENT_MODIFICATION "${DICTCOMM_ON_STAND_IN};ON_DEVICE_TOO=set:1")
  endif()
endif()
