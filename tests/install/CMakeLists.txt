# A library built with sanitizers is not for installing: only a program built likewise can load it.
if(DICTCOMM_SANITIZE OR NOT DICTCOMM_INSTALL)
  return()
endif()

function(add_install_test name step)
  add_test(NAME Install.${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${step} ${PROJECT_BINARY_DIR})
  set_tests_properties(Install.${name} PROPERTIES TIMEOUT 300 ${ARGN}
    ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE=${CMAKE_COMMAND};NM=${CMAKE_NM};LIBDIR=${CMAKE_INSTALL_LIBDIR}")
endfunction()

add_install_test(FillsAPrefix install FIXTURES_SETUP installed)
add_install_test(OutsideProjectBuildsByCMake cmake FIXTURES_REQUIRED installed)
add_install_test(OutsideProjectBuildsByPkgConfig pkg-config FIXTURES_REQUIRED installed)
add_install_test(AnotherStandardOrAbiIsOneError settings FIXTURES_REQUIRED installed)
add_install_test(ExportsOnlyTheApi symbols FIXTURES_REQUIRED installed)

function(add_packaging_test name)
  add_test(NAME Packaging.${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/packaging.sh ${PROJECT_BINARY_DIR} ${ARGN})
  set_tests_properties(Packaging.${name} PROPERTIES LABELS packaging TIMEOUT 1800 SKIP_RETURN_CODE 77
    RESOURCE_LOCK packaging ENVIRONMENT "CMAKE=${CMAKE_COMMAND};CPACK=${CMAKE_CPACK_COMMAND}")
endfunction()

# FetchContent takes the same dependencies as this build.
file(CONFIGURE OUTPUT dependencies.cmake CONTENT [[set(CMAKE_PREFIX_PATH "@CMAKE_PREFIX_PATH@" CACHE STRING "")]] @ONLY)
add_packaging_test(TarballServesBothCompilers tarball)
add_packaging_test(DebServesBothCompilers deb)
add_packaging_test(FetchContentBuildsByGcc fetch g++)
add_packaging_test(FetchContentBuildsByClang fetch clang++)
foreach(route folder wheel git)
  add_test(NAME Packaging.Pip.${route} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/pip.sh ${route})
  set_tests_properties(Packaging.Pip.${route} PROPERTIES LABELS packaging TIMEOUT 1800 RESOURCE_LOCK packaging
    ENVIRONMENT "STAND_IN=${PROJECT_BINARY_DIR}/stand-in;OTHER_UCP=${DICTCOMM_UCP_LIBRARY}")
endforeach()

# Never built here: it gives the outside project's source an entry in compile_commands.json, for clang-tidy.
add_library(dictcomm_consumer OBJECT EXCLUDE_FROM_ALL consumer/main.cpp)
target_link_libraries(dictcomm_consumer PRIVATE dictcomm_options)
