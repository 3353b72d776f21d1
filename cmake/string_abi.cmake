# <dictcomm/export.hpp> compares a program's std::string with the library's, and must be told if that is not the usual.
# Sets abi_definition, which is empty if it is.

get_directory_property(inherited_definitions COMPILE_DEFINITIONS)
get_directory_property(inherited_options COMPILE_OPTIONS)
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
string(REGEX MATCHALL "_GLIBCXX_USE_CXX11_ABI=[01]" chosen_abi
  "${inherited_definitions};${inherited_options};${CMAKE_CXX_FLAGS_${build_type}}")
list(TRANSFORM chosen_abi PREPEND -D)
function(find_string_abi)
  set(CMAKE_REQUIRED_DEFINITIONS ${chosen_abi})
  set(CMAKE_REQUIRED_QUIET ON)
  include(CheckCXXSourceCompiles)
  foreach(abi 1 0)
    unset(DICTCOMM_HAS_ABI CACHE)
    check_cxx_source_compiles("#include <cstddef>\nint main() { static_assert(_GLIBCXX_USE_CXX11_ABI == ${abi}, \"\"); }"
      DICTCOMM_HAS_ABI)
    if(DICTCOMM_HAS_ABI)
      set(string_abi ${abi} PARENT_SCOPE)
      return()
    endif()
  endforeach()
  set(string_abi 2 PARENT_SCOPE)
endfunction()
find_string_abi()
set(abi_definition "")
if(NOT string_abi EQUAL 1)
  set(abi_definition DICTCOMM_STRING_ABI=${string_abi})
endif()
