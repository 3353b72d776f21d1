#pragma once
// What a fragment in the docs may assume: `dc`, a Communicator `comm`, and the headers below. One that names MPI runs
// between MPI_Init and MPI_Finalize.
#include <chrono>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include <dictcomm/dictcomm.hpp>

#ifdef WITH_MPI
#include <mpi.h>
#endif
#ifdef WITH_CUDA
#include <cuda_runtime.h>
#endif

namespace dc = dictcomm;

namespace docs {

using Fragment = void (*)(dc::Communicator&);
inline std::map<std::string, Fragment> fragments;

inline bool add(const std::string& name, Fragment fragment) { return fragments.emplace(name, fragment).second; }

inline void run(const std::string& name) {
  auto comm = dc::Communicator::connect();
  fragments.at(name)(comm);
}

}  // namespace docs

// NOLINTNEXTLINE(misc-definitions-in-headers): only the generated fragments.cpp includes this file
int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: fragments PAGE:LINE plain|mpi|cuda|nccl\n";
    return 2;
  }
  const std::string needs = argv[2];
#ifdef WITH_CUDA
  if (int gpus = 0; (needs == "cuda" || needs == "nccl") && (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0)) {
    std::cout << "skipped: there is no GPU\n";
    return 0;
  }
#endif
#ifdef WITH_MPI
  if (needs == "mpi") {
    MPI_Init(&argc, &argv);
    docs::run(argv[1]);
    return MPI_Finalize();
  }
#endif
  docs::run(argv[1]);
}
