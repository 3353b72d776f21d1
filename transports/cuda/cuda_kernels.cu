// Compiled to a fat binary, which cuda.cpp embeds and loads by these names.
#include "transports/cuda/move_work.hpp"
#include "transports/cuda/reduce_work.hpp"

namespace dictcomm::detail {

/// Writes the sum of all threads' shares to `total`, unless that is null for the whole block.
__device__ inline void add_up(std::uint64_t share, std::uint64_t* total) {
  __shared__ std::uint64_t shares[kThreads];
  if (total == nullptr) return;
  shares[threadIdx.x] = share;
  __syncthreads();
  if (threadIdx.x != 0) return;
  std::uint64_t sum = 0;
  for (const std::uint64_t each : shares) sum += each;
  *total = sum;
}

extern "C" __global__ void dictcomm_move(const Move* moves) {
  const Move move = moves[blockIdx.x];
  add_up(run_move(move, threadIdx.x, kThreads), move.checksum);
}

#define DICTCOMM_REDUCE_KERNEL(wide, W)                                        \
  extern "C" __global__ void dictcomm_reduce_##wide(const ReduceTask* tasks) { \
    const ReduceTask task = tasks[blockIdx.x];                                 \
    add_up(run_reduce<W>(task, threadIdx.x, kThreads), task.checksum);         \
  }

DICTCOMM_REDUCE_KERNEL(truth, std::uint8_t)
DICTCOMM_REDUCE_KERNEL(i64, std::int64_t)
DICTCOMM_REDUCE_KERNEL(i128, Int128)
DICTCOMM_REDUCE_KERNEL(f32, float)
DICTCOMM_REDUCE_KERNEL(f64, double)
DICTCOMM_REDUCE_KERNEL(c64, Complex<float>)
DICTCOMM_REDUCE_KERNEL(c128, Complex<double>)

}  // namespace dictcomm::detail
