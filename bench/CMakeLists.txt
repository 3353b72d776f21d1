add_library(dictcomm_workloads STATIC workloads.cpp)
target_link_libraries(dictcomm_workloads PUBLIC dictcomm_options)

find_library(DICTCOMM_GLOO_LIBRARY gloo)
find_path(DICTCOMM_GLOO_INCLUDE_DIR gloo/allreduce.h)
set(DICTCOMM_MPICH "" CACHE PATH "The prefix of an MPICH, for the target dictcomm_bench_mpich")

function(add_benchmark target)
  add_executable(${target} ${ARGN}
    catalogue.cpp floor.cpp gloo.cpp main.cpp measure.cpp report.cpp with_bare.cpp with_cereal.cpp with_dictcomm.cpp)
  target_link_libraries(${target} PRIVATE dictcomm dictcomm_workloads benchmark::benchmark)
  if(DICTCOMM_GLOO_LIBRARY AND DICTCOMM_GLOO_INCLUDE_DIR)
    set_source_files_properties(gloo.cpp PROPERTIES COMPILE_DEFINITIONS WITH_GLOO)
    target_include_directories(${target} SYSTEM PRIVATE ${DICTCOMM_GLOO_INCLUDE_DIR})
    # Gloo would load the system's libibverbs, which may be too old for the MPI.
    find_library(DICTCOMM_VERBS_LIBRARY NAMES libibverbs.so.1)
    target_link_libraries(${target} PRIVATE
      -Wl,--no-as-needed $<$<BOOL:${DICTCOMM_VERBS_LIBRARY}>:${DICTCOMM_VERBS_LIBRARY}> ${DICTCOMM_GLOO_LIBRARY})
  endif()
endfunction()

add_benchmark(dictcomm_bench)
target_link_libraries(dictcomm_bench PRIVATE MPI::MPI_CXX)
if(DICTCOMM_MPICH)
  add_benchmark(dictcomm_bench_mpich EXCLUDE_FROM_ALL)
  target_compile_options(dictcomm_bench_mpich PRIVATE -I${DICTCOMM_MPICH}/include -DMPICH_SKIP_MPICXX)
  target_link_libraries(dictcomm_bench_mpich PRIVATE ${DICTCOMM_MPICH}/lib/libmpi.so.12)
  set_target_properties(dictcomm_bench_mpich PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()

add_executable(dictcomm_cluster_bench cluster.cpp)
target_link_libraries(dictcomm_cluster_bench PRIVATE dictcomm dictcomm_workloads MPI::MPI_CXX nlohmann_json::nlohmann_json)
target_compile_options(dictcomm_cluster_bench PRIVATE ${DICTCOMM_COLD})

add_executable(dictcomm_growth growth.cpp)
target_link_libraries(dictcomm_growth PRIVATE dictcomm dictcomm_options)

add_executable(dictcomm_recovery_bench recovery.cpp)
target_link_libraries(dictcomm_recovery_bench PRIVATE dictcomm dictcomm_options MPI::MPI_CXX)

add_executable(dictcomm_submission submission.cpp)
target_link_libraries(dictcomm_submission PRIVATE dictcomm dictcomm_workloads)

if(DICTCOMM_BUILD_TESTS)
  # The program fails if any value is wrong. Its times are not judged.
  set(mpirun ${MPIEXEC_EXECUTABLE} --oversubscribe --bind-to none -n)
  add_test(NAME Benchmark.GetsNoValueWrong COMMAND ${mpirun} 2 $<TARGET_FILE:dictcomm_bench> --quick)
  add_test(NAME Benchmark.GetsNoValueWrongAtThreeRanks
    COMMAND ${mpirun} 3 $<TARGET_FILE:dictcomm_bench> --quick "--benchmark_filter=-features|64MiB")
  set(environment
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    UCX_NET_DEVICES=lo OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader)
  set_tests_properties(Benchmark.GetsNoValueWrong Benchmark.GetsNoValueWrongAtThreeRanks PROPERTIES
    TIMEOUT 300 ENVIRONMENT "${environment}")
endif()

if(DICTCOMM_WITH_CUDA)
  add_subdirectory(gpu)
endif()
