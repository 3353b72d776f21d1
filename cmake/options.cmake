# dictcomm_options: how every file of this project is compiled. None of it reaches users of the library.

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

add_library(dictcomm_options INTERFACE)
target_compile_features(dictcomm_options INTERFACE cxx_std_20)
target_include_directories(dictcomm_options INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(dictcomm_options INTERFACE Threads::Threads cereal::cereal dictcomm_fmt)

include(${CMAKE_CURRENT_LIST_DIR}/string_abi.cmake)
target_compile_definitions(dictcomm_options INTERFACE ${abi_definition})

set(flags
  -Wall -Wextra -Wpedantic -Wshadow -Wnon-virtual-dtor -Woverloaded-virtual -Wimplicit-fallthrough
  # A fused multiply-add rounds differently, so ranks on different processors would disagree.
  -ffp-contract=off
  -fno-semantic-interposition)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND flags -Wno-restrict -Wno-stringop-overflow -Wno-array-bounds)  # set off by std::string concatenation
endif()
if(NOT PROJECT_IS_TOP_LEVEL)
  list(APPEND flags -fno-fast-math)  # a parent's -ffast-math would reorder sums, and drop the checks for NaN
endif()
if(DICTCOMM_WERROR)
  list(APPEND flags -Werror)
endif()

if(DICTCOMM_SANITIZE)
  list(APPEND flags -fsanitize=${DICTCOMM_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -UNDEBUG)
  if(DICTCOMM_SANITIZE STREQUAL "thread")
    list(APPEND flags -O0)  # few tests run under it, so the build is what takes the time
  else()
    list(APPEND flags -O1)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND flags -Wno-maybe-uninitialized)  # instrumentation sets it off inside the standard library
  endif()
  target_link_options(dictcomm_options INTERFACE -fsanitize=${DICTCOMM_SANITIZE})
endif()
target_compile_options(dictcomm_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")

# For code that runs once in a job: it builds in half the time.
if(NOT DICTCOMM_SANITIZE)
  set(DICTCOMM_COLD $<$<CONFIG:Release>:-O1>)
endif()

add_library(dictcomm_fmt STATIC ${CMAKE_CURRENT_LIST_DIR}/fmt.cpp)
target_compile_features(dictcomm_fmt PUBLIC cxx_std_20)
target_include_directories(dictcomm_fmt SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)

# Given a plain -include, clang-tidy would try to load g++'s precompiled header, and fail.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set(CMAKE_CXX_COMPILE_OPTIONS_USE_PCH -Xpreprocessor -include -Xpreprocessor <PCH_HEADER>)
endif()
# Parsing these headers is a third of the library's build, so its layers share one precompiled copy.
add_library(dictcomm_precompiled OBJECT ${CMAKE_CURRENT_LIST_DIR}/precompiled.cpp)
target_link_libraries(dictcomm_precompiled PRIVATE dictcomm_options)
target_precompile_headers(dictcomm_precompiled PRIVATE
  <algorithm> <atomic> <chrono> <functional> <map> <memory> <mutex> <optional> <span> <string> <vector> <fmt/format.h>)
