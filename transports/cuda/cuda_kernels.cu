// Compiled to a fat binary, which cuda.cpp embeds and loads by these names.
#include "transports/cuda/work.hpp"

namespace dictcomm::detail {

extern "C" __global__ void dictcomm_move(const Move* moves) { run_move(moves[blockIdx.x], threadIdx.x, kThreads); }

#define DICTCOMM_REDUCE_KERNEL(wide, W)                                        \
  extern "C" __global__ void dictcomm_reduce_##wide(const ReduceTask* tasks) { \
    run_reduce<W>(tasks[blockIdx.x], threadIdx.x, kThreads);                   \
  }

DICTCOMM_REDUCE_KERNEL(truth, std::uint8_t)
DICTCOMM_REDUCE_KERNEL(i64, std::int64_t)
DICTCOMM_REDUCE_KERNEL(i128, Int128)
DICTCOMM_REDUCE_KERNEL(f32, float)
DICTCOMM_REDUCE_KERNEL(f64, double)
DICTCOMM_REDUCE_KERNEL(c64, Complex<float>)
DICTCOMM_REDUCE_KERNEL(c128, Complex<double>)

/// Each block takes an equal share of the words, and writes one of `sums`.
extern "C" __global__ void dictcomm_summed_copy(const Words* from, Words* to, std::uint64_t count,
                                                std::uint64_t* sums) {
  __shared__ std::uint64_t shares[kThreads];
  const std::uint64_t first = count * blockIdx.x / gridDim.x;
  const std::uint64_t last = count * (blockIdx.x + 1) / gridDim.x;
  shares[threadIdx.x] = run_summed_copy(from, to, first + threadIdx.x, last, kThreads);
  __syncthreads();
  if (threadIdx.x != 0) return;
  std::uint64_t sum = 0;
  for (const std::uint64_t share : shares) sum += share;
  sums[blockIdx.x] = sum;
}

}  // namespace dictcomm::detail
