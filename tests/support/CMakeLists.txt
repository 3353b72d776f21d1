# Names no library of ours, so that a test may link the whole library or serialization alone.
add_library(dictcomm_test_support STATIC checks.cpp elements.cpp processes.cpp random_values.cpp)
target_link_libraries(dictcomm_test_support PUBLIC dictcomm_options GTest::gtest)
# The programs that reuse the precompiled header must be compiled as it was.
target_compile_options(dictcomm_test_support PUBLIC -fPIE)
target_precompile_headers(dictcomm_test_support PRIVATE <gtest/gtest.h> <dictcomm/dictcomm.hpp>)
# Tests are compiled for a quick build, but for the few files in which they spend their time.
set_source_files_properties(elements.cpp random_values.cpp PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
if(DICTCOMM_SANITIZE)
  set_source_files_properties(processes.cpp PROPERTIES COMPILE_DEFINITIONS DICTCOMM_SANITIZED)
else()
  target_compile_options(dictcomm_test_support PUBLIC -O0)
endif()
