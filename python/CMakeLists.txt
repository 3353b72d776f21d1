# The package is laid out in <build>/python/dictcomm, which PYTHONPATH can name. pip installs it through pyproject.toml.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
find_path(DICTCOMM_DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED HINTS ${Python_INCLUDE_DIRS}/..)

# Python's prefix may hold other copies of the remaining headers, so only this folder of it is shown.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/third_party)
file(CREATE_LINK ${DICTCOMM_DLPACK_INCLUDE_DIR}/dlpack ${CMAKE_CURRENT_BINARY_DIR}/third_party/dlpack SYMBOLIC)

nanobind_add_module(dictcomm_python NOMINSIZE NB_SUPPRESS_WARNINGS
  native/allocator.cpp
  native/arrays.cpp
  native/calls.cpp
  native/exchanges.cpp
  native/kept_dicts.cpp
  native/local.cpp
  native/module.cpp
  native/objects.cpp
  native/options.cpp
  native/pack.cpp
  native/running.cpp
  native/session.cpp
  native/stream_reader.cpp
  native/stream_writer.cpp
  native/unpack.cpp)
target_link_libraries(dictcomm_python PRIVATE dictcomm dictcomm_options)
target_include_directories(dictcomm_python SYSTEM PRIVATE
  ${Python_NumPy_INCLUDE_DIRS} ${CMAKE_CURRENT_BINARY_DIR}/third_party)
target_compile_definitions(dictcomm_python PRIVATE DICTCOMM_VERSION="${PROJECT_VERSION}")
target_precompile_headers(dictcomm_python PRIVATE <nanobind/nanobind.h> <functional> <optional> <string> <vector>)
set_target_properties(dictcomm_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/dictcomm)

if(SKBUILD)
  # A wheel cannot hold links, so the library gets one name.
  set_property(TARGET dictcomm PROPERTY VERSION)
  set_property(TARGET dictcomm PROPERTY SOVERSION)
  set_target_properties(dictcomm PROPERTIES OUTPUT_NAME dictcomm_python)
  set_target_properties(dictcomm_python PROPERTIES INSTALL_RPATH "$ORIGIN")
  set_target_properties(dictcomm dictcomm_doctor PROPERTIES INSTALL_RPATH "$ORIGIN/ucx/lib")
  install(TARGETS dictcomm dictcomm_python dictcomm_doctor DESTINATION dictcomm)
  # dictcomm/_ucx.py chooses between these, which stay linked to the loader's UCX, and those that get the private one.
  install(TARGETS dictcomm dictcomm_doctor DESTINATION dictcomm/shared_ucx)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND [[${Python_EXECUTABLE}]]
    [[${CMAKE_CURRENT_SOURCE_DIR}/bundle_ucx.py]] [[${CMAKE_NM}]] \"\${CMAKE_INSTALL_PREFIX}/dictcomm\"
    $<TARGET_FILE_NAME:dictcomm> $<TARGET_FILE_NAME:dictcomm_doctor>)")
  install(TARGETS dictcomm_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/dictcomm)
  file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} dictcomm/*.py dictcomm/*.pyi dictcomm/py.typed)
  foreach(module IN LISTS modules)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${module} ${CMAKE_CURRENT_BINARY_DIR}/${module} SYMBOLIC)
  endforeach()
  # What pip would install for DICTCOMM_PATCH_TORCH.
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/_dictcomm_autoload ${CMAKE_CURRENT_BINARY_DIR}/_dictcomm_autoload SYMBOLIC)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/dictcomm.dist-info/METADATA "Name: dictcomm\nVersion: ${PROJECT_VERSION}\n")
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/dictcomm.dist-info/entry_points.txt
    "[torch.backends]\ndictcomm = _dictcomm_autoload:run\n")
endif()
