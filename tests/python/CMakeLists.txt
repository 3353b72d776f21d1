if(NOT DICTCOMM_BUILD_PYTHON)
  return()
endif()
find_package(Python REQUIRED COMPONENTS Interpreter)

set(environment PYTHONPATH=${PROJECT_BINARY_DIR}/python PYTHONDONTWRITEBYTECODE=1 PYTHONHASHSEED=0 OMP_NUM_THREADS=1
  UCX_NET_DEVICES=lo GLOO_SOCKET_IFNAME=lo HYPOTHESIS_STORAGE_DIRECTORY=${CMAKE_CURRENT_BINARY_DIR}/hypothesis
  PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
set(torchrun ${Python_EXECUTABLE} -m torch.distributed.run --standalone --local-addr=127.0.0.1 --no-python)
set(run $<TARGET_FILE:dictcomm_cli> run)

# add_python_test(NAME FILE [LAUNCHER...]): every rank runs the whole file.
function(add_python_test name file)
  add_test(NAME Python.${name} COMMAND ${ARGN} ${Python_EXECUTABLE} -m pytest -q -x -p no:cacheprovider
    ${CMAKE_CURRENT_SOURCE_DIR}/test_${file}.py)
  set_tests_properties(Python.${name} PROPERTIES LABELS python TIMEOUT 300 ENVIRONMENT "${environment}")
endfunction()

add_python_test(Values values)
add_python_test(Processes processes)
add_python_test(Example example)
add_python_test(Docs docs)
set_tests_properties(Python.Docs PROPERTIES ENVIRONMENT_MODIFICATION PATH=path_list_prepend:$<TARGET_FILE_DIR:dictcomm_cli>)
add_python_test(Calls.1 calls)
add_python_test(Calls.3 calls ${run} -n 3)
add_python_test(Cuda cuda ${run} -n 2)
set_tests_properties(Python.Cuda PROPERTIES SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in")
if(DICTCOMM_WITH_CUDA)
  add_python_test(StandIn stand_in ${run} -n 2)
  set_tests_properties(Python.StandIn PROPERTIES ENVIRONMENT_MODIFICATION ${DICTCOMM_ON_STAND_IN})
endif()
add_python_test(DropIns drop_ins ${torchrun} --nproc-per-node=3)
add_python_test(FoundingReports.mpirun founding_reports ${MPIEXEC_EXECUTABLE} -n 8 --oversubscribe --bind-to none)
add_python_test(FoundingReports.torchrun founding_reports ${torchrun} --nproc-per-node=8)
add_python_test(FoundingReports.run founding_reports ${run} -n 8)
set_property(TEST Python.FoundingReports.run APPEND PROPERTY ENVIRONMENT DICTCOMM_TEST_LONG=1)
set_tests_properties(Python.FoundingReports.run PROPERTIES RUN_SERIAL ON)
