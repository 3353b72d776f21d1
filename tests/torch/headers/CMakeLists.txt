cmake_minimum_required(VERSION 3.22)
project(dictcomm_header_tests LANGUAGES CXX)

option(OLD_DLPACK "Test with the system's dlpack.h, and without LibTorch" OFF)

find_package(dictcomm REQUIRED)
find_package(GTest REQUIRED)

add_executable(header_tests dlpack_test.cpp)
target_link_libraries(header_tests PRIVATE dictcomm::dictcomm GTest::gtest_main)
if(NOT OLD_DLPACK)
  find_package(Torch REQUIRED)
  target_sources(header_tests PRIVATE torch_test.cpp)
  target_link_libraries(header_tests PRIVATE torch)

  file(READ ../../../docs/torch.md page)
  string(REGEX MATCH "```cpp\n([^`]+)```" block "${page}")
  file(WRITE ${PROJECT_BINARY_DIR}/docs_block.inc "${CMAKE_MATCH_1}")
  target_compile_definitions(header_tests PRIVATE DOCS_BLOCK="${PROJECT_BINARY_DIR}/docs_block.inc")
endif()

# The headers under test must not be spared the warnings, as a system's are.
set_target_properties(dictcomm::dictcomm PROPERTIES IMPORTED_NO_SYSTEM ON)
get_target_property(folders dictcomm::dictcomm INTERFACE_INCLUDE_DIRECTORIES)
list(FILTER folders INCLUDE REGEX third_party$)
target_include_directories(header_tests SYSTEM PRIVATE ${folders})
target_compile_options(header_tests PRIVATE -Wall -Wextra -Wpedantic -Wshadow -Werror)
