# add_fuzzer(NAME [SOURCES FILE...] [LIBRARIES TARGET...]): NAME.cpp defines the Target of that name. Each program is
# instrumented throughout, so it takes only the sources that its parsers need.
function(add_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 fuzzer "" "" "SOURCES;LIBRARIES")
  if(NOT DICTCOMM_BUILD_FUZZERS)
    target_sources(dictcomm_fuzz_tests PRIVATE ${name}.cpp)
    return()
  endif()
  list(TRANSFORM fuzzer_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)
  add_executable(fuzz_${name} main.cpp ${name}.cpp ${fuzzer_SOURCES})
  target_compile_definitions(fuzz_${name} PRIVATE DICTCOMM_FUZZ_TARGET=${name})
  target_link_libraries(fuzz_${name} PRIVATE dictcomm_options ${fuzzer_LIBRARIES})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endfunction()

if(NOT DICTCOMM_BUILD_FUZZERS)
  add_executable(dictcomm_fuzz_tests replay_test.cpp)
  target_link_libraries(dictcomm_fuzz_tests
    PRIVATE dictcomm_serialization dictcomm_transports dictcomm_runtime dictcomm_test_support GTest::gtest_main)
  target_compile_definitions(dictcomm_fuzz_tests PRIVATE FINDINGS="${CMAKE_CURRENT_SOURCE_DIR}/findings")
  target_precompile_headers(dictcomm_fuzz_tests REUSE_FROM dictcomm_test_support)
  add_test(NAME FuzzReplay COMMAND dictcomm_fuzz_tests)
else()
  set(bootstrap address.cpp nesting.cpp card.cpp contact.cpp invitation.cpp messages.cpp no_pmix.cpp pmi.cpp socket.cpp
    table.cpp)
  set(control link.cpp messages.cpp roll_call.cpp)
  list(TRANSFORM bootstrap PREPEND ${PROJECT_SOURCE_DIR}/transports/bootstrap/)
  list(TRANSFORM control PREPEND ${PROJECT_SOURCE_DIR}/transports/membership/)
  add_library(fuzzed_transports STATIC ${bootstrap} ${control} ${PROJECT_SOURCE_DIR}/transports/bootstrap/host.cpp)
  target_link_libraries(fuzzed_transports PRIVATE dictcomm_base ${CMAKE_DL_LIBS})
endif()

set(reduce finish_numbers.cpp fused_sum.cpp kernels.cpp key_table.cpp merge.cpp number.cpp outcome.cpp partial.cpp
  plan.cpp tensor_job.cpp)
list(TRANSFORM reduce PREPEND runtime/collectives/reduce/)

# ./dev fuzz runs each that begins a line here. targets.hpp and replay_test.cpp list them too.
add_fuzzer(frames LIBRARIES dictcomm_serialization)
add_fuzzer(agreement SOURCES ${reduce} LIBRARIES dictcomm_serialization)
add_fuzzer(rendezvous LIBRARIES fuzzed_transports)
add_fuzzer(start_up LIBRARIES fuzzed_transports)
add_fuzzer(roll_call LIBRARIES fuzzed_transports)
add_fuzzer(calls LIBRARIES dictcomm_serialization dictcomm_transports dictcomm_runtime)
