# The library, its headers, the programs, a CMake package and a pkg-config file. The prefix can be moved afterwards.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The rpaths lead to the library and to the UCX that it was built with, so nobody needs LD_LIBRARY_PATH.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_property(TARGET dictcomm_cli APPEND PROPERTY INSTALL_RPATH $ORIGIN/${bin_to_lib})
get_filename_component(ucx_dir ${DICTCOMM_UCP_LIBRARY} DIRECTORY)
if(NOT ucx_dir IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
  set_property(TARGET dictcomm dictcomm_doctor APPEND PROPERTY INSTALL_RPATH ${ucx_dir})
endif()

set(include_dirs ${CMAKE_INSTALL_INCLUDEDIR})
if(foreign_cereal)
  list(APPEND include_dirs ${CMAKE_INSTALL_INCLUDEDIR}/dictcomm/third_party)
  install(DIRECTORY ${foreign_cereal} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/dictcomm/third_party)
endif()

install(DIRECTORY include/dictcomm TYPE INCLUDE)
install(TARGETS dictcomm EXPORT dictcomm-targets INCLUDES DESTINATION ${include_dirs})
set_target_properties(dictcomm_cli PROPERTIES EXPORT_NAME launcher)
install(TARGETS dictcomm_cli EXPORT dictcomm-targets)
install(TARGETS dictcomm_doctor)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/dictcomm)
install(EXPORT dictcomm-targets NAMESPACE dictcomm:: DESTINATION ${package_dir})
write_basic_package_version_file(dictcomm-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/dictcomm-config.cmake ${PROJECT_BINARY_DIR}/dictcomm-config-version.cmake DESTINATION ${package_dir})

set(pkgconfig_dir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
set(pkgconfig_cflags "")
foreach(dir IN LISTS include_dirs)
  cmake_path(ABSOLUTE_PATH dir BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
  file(RELATIVE_PATH dir ${pkgconfig_dir} ${dir})
  string(APPEND pkgconfig_cflags " -I\${pcfiledir}/${dir}")
endforeach()
if(abi_definition)
  string(APPEND pkgconfig_cflags " -D${abi_definition}")
endif()
configure_file(cmake/dictcomm.pc.in dictcomm.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/dictcomm.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
