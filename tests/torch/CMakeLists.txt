# A library built with sanitizers is not for installing: only a program built likewise can load it.
if(DICTCOMM_SANITIZE OR NOT DICTCOMM_INSTALL)
  return()
endif()

set(DICTCOMM_TORCH_PREFIX ${PROJECT_SOURCE_DIR}/.deps/torch
  CACHE PATH "A prefix with LibTorch, zlib, and a Python that has torch and scikit-learn")

function(add_torch_test name step)
  add_test(NAME Torch.${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${step} ${PROJECT_BINARY_DIR})
  set_tests_properties(Torch.${name} PROPERTIES LABELS torch TIMEOUT 600 SKIP_RETURN_CODE 77 ${ARGN}
    ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE=${CMAKE_COMMAND};TORCH=${DICTCOMM_TORCH_PREFIX};GTEST=${GTest_DIR}")
endfunction()

add_torch_test(FillsAPrefix install FIXTURES_SETUP torch_prefix)
add_torch_test(ExampleFollowsOneProcess example FIXTURES_REQUIRED torch_prefix)
add_torch_test(Headers headers FIXTURES_REQUIRED torch_prefix)
add_torch_test(OldDLPack old-dlpack FIXTURES_REQUIRED torch_prefix)

# Never built here: it gives the outside projects' sources entries in compile_commands.json, for clang-tidy.
add_library(dictcomm_torch_sources OBJECT EXCLUDE_FROM_ALL
  ${PROJECT_SOURCE_DIR}/examples/torch/train.cpp headers/dlpack_test.cpp headers/torch_test.cpp)
target_link_libraries(dictcomm_torch_sources PRIVATE dictcomm_options GTest::gtest)
target_include_directories(dictcomm_torch_sources SYSTEM PRIVATE
  ${DICTCOMM_TORCH_PREFIX}/include ${DICTCOMM_TORCH_PREFIX}/include/torch/csrc/api/include)
