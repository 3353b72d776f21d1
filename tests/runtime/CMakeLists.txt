add_library(dictcomm_test_world OBJECT reference.cpp world.cpp)
target_link_libraries(dictcomm_test_world PUBLIC dictcomm_test_support)
set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)

# Every rank runs the whole of this program. By hand: dictcomm run -n 3 dictcomm_collective_tests --gtest_filter=...
add_executable(dictcomm_collective_tests
  agreement_test.cpp async_test.cpp broadcast_in_place_test.cpp exchange_test.cpp gather_test.cpp in_place_test.cpp
  join_test.cpp plan_test.cpp reduce_keys_test.cpp reduce_numbers_test.cpp reduce_property_test.cpp split_test.cpp
  traffic_test.cpp transfer_test.cpp)
target_link_libraries(dictcomm_collective_tests PRIVATE dictcomm dictcomm_test_world)
add_dependencies(dictcomm_collective_tests dictcomm_cli)

add_executable(dictcomm_allocation_tests allocation_test.cpp)
target_link_libraries(dictcomm_allocation_tests PRIVATE dictcomm dictcomm_test_world)

add_executable(dictcomm_runtime_tests concat_test.cpp journal_test.cpp memory_test.cpp own_world_test.cpp)
target_link_libraries(dictcomm_runtime_tests PRIVATE dictcomm dictcomm_test_support GTest::gtest_main)

# journal_test.cpp runs the recipe of docs/observing.md, with its own work where that has comments.
set(page ${PROJECT_SOURCE_DIR}/docs/observing.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} recipe)
string(REGEX REPLACE ".*```cpp\n#include <algorithm>\n([^`]+)```.*" "\\1" recipe "${recipe}")
string(REGEX REPLACE "// This rank's own work[^\n]*" "work(step);" recipe "${recipe}")
string(REGEX REPLACE "// Calls of NCCL[^\n]*" "meet_elsewhere();" recipe "${recipe}")
file(CONFIGURE OUTPUT straggler_recipe.inc CONTENT "@recipe@" @ONLY)
set_property(SOURCE journal_test.cpp PROPERTY INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})

foreach(target dictcomm_test_world dictcomm_collective_tests dictcomm_allocation_tests dictcomm_runtime_tests)
  target_precompile_headers(${target} REUSE_FROM dictcomm_test_support)
endforeach()

set(transport_shm UCX_NET_DEVICES=lo UCX_TLS=all)
set(transport_tcp UCX_NET_DEVICES=lo UCX_TLS=tcp)

# Ways to lower the thresholds, so that small inputs reach every algorithm.
set(variant_log_rounds DICTCOMM_DIRECT_RANKS=1)
set(variant_no_eager DICTCOMM_EAGER_BYTES=0)
set(variant_small_chunks DICTCOMM_CHUNK_BYTES=64)
set(variant_small_table DICTCOMM_KEY_TABLE_SLOTS=4)

function(add_collective_test transport ranks)
  string(JOIN "." name Collectives ${transport} ${ranks} ${ARGN})
  set(environment ${transport_${transport}} DICTCOMM_TIMEOUT=30s
    DICTCOMM_TEST_RANKS=${ranks} DICTCOMM_TEST_TRANSPORT=${transport})
  set(filter "*")
  foreach(variant IN LISTS ARGN)
    list(APPEND environment ${variant_${variant}})
    set(filter "-Traffic.*")
  endforeach()
  add_test(NAME ${name} COMMAND dictcomm_cli run -n ${ranks} --
    $<TARGET_FILE:dictcomm_collective_tests> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" PROCESSORS ${ranks} TIMEOUT 300)
endfunction()

foreach(ranks 1 2 3 4 5 8 12)
  add_collective_test(shm ${ranks})
  add_collective_test(tcp ${ranks})
endforeach()
add_collective_test(shm 1 no_eager small_chunks small_table)
add_collective_test(shm 2 log_rounds)
add_collective_test(shm 2 no_eager)
add_collective_test(shm 3 log_rounds)
add_collective_test(shm 3 small_chunks)
add_collective_test(shm 3 small_table)
add_collective_test(shm 4 log_rounds no_eager)
add_collective_test(shm 5 log_rounds small_table)
add_collective_test(shm 5 no_eager small_chunks)
add_collective_test(shm 7 log_rounds no_eager small_chunks small_table)
add_collective_test(shm 8 log_rounds)
add_collective_test(shm 12 no_eager)
add_collective_test(tcp 2 no_eager small_chunks)
add_collective_test(tcp 3 log_rounds no_eager small_chunks small_table)
# The ranks' hosts differ in name alone, so their messages still stay on loopback.
function(add_hosts_test placement)
  string(REPLACE "," ";" hosts ${placement})
  list(LENGTH hosts ranks)
  string(REPLACE "," "" name Collectives.hosts.${placement})
  add_test(NAME ${name} COMMAND dictcomm_cli run -n ${ranks} -- ${PROJECT_SOURCE_DIR}/tests/hosts/named.sh ${placement}
    $<TARGET_FILE:dictcomm_collective_tests> --gtest_brief=1 --gtest_filter=-Traffic.*)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${transport_shm};DICTCOMM_TIMEOUT=30s;${ARGN}" PROCESSORS ${ranks}
    TIMEOUT 300 SKIP_REGULAR_EXPRESSION "cannot make namespaces")
endfunction()
add_hosts_test(0,0,1,1)
add_hosts_test(0,1,0,0,2,1,1 ${variant_no_eager} DICTCOMM_CHUNK_BYTES=4096 DICTCOMM_MAPPED_RANKS=2)
set_tests_properties(Collectives.hosts.0100211 PROPERTIES LABELS long)
set_tests_properties(Collectives.tcp.12 Collectives.shm.12.no_eager
  Collectives.tcp.3.log_rounds.no_eager.small_chunks.small_table PROPERTIES LABELS long)
if(NOT DICTCOMM_SANITIZE)  # the sanitizers' stage runs no long tests, and should see this one
  set_tests_properties(Collectives.tcp.8 PROPERTIES LABELS long)
endif()

foreach(ranks 2 9)  # nine are too many for a direct exchange
  add_test(NAME Allocations.${ranks} COMMAND dictcomm_cli run -n ${ranks} -- $<TARGET_FILE:dictcomm_allocation_tests>)
  set_tests_properties(Allocations.${ranks} PROPERTIES PROCESSORS ${ranks}
    ENVIRONMENT "${transport_shm};DICTCOMM_TEST_RANKS=${ranks};DICTCOMM_TEST_TRANSPORT=shm")
endforeach()

add_test(NAME Runtime COMMAND dictcomm_runtime_tests --gtest_filter=-Long.*:Memory.*:Straggler.*)
add_test(NAME Runtime.memory_and_stragglers COMMAND dictcomm_runtime_tests --gtest_filter=Memory.*:Straggler.*)
add_test(NAME Runtime.tcp COMMAND dictcomm_runtime_tests --gtest_filter=Deadline.ALate*:Waiting.*)
add_test(NAME Runtime.long COMMAND dictcomm_runtime_tests --gtest_filter=Long.*)
set_tests_properties(Runtime Runtime.memory_and_stragglers Runtime.long PROPERTIES ENVIRONMENT "${transport_shm}")
set_tests_properties(Runtime.memory_and_stragglers PROPERTIES LABELS long)
set_tests_properties(Runtime.tcp PROPERTIES ENVIRONMENT "${transport_tcp}")
# This one needs 13 GiB of memory.
set_tests_properties(Runtime.long PROPERTIES LABELS long RUN_SERIAL ON)
