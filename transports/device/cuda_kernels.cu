#include "transports/device/cuda_kernels.hpp"

namespace dictcomm::detail::cuda {
namespace {

constexpr unsigned kThreads = 256;

__global__ void move_kernel(const Move* moves) { run_move(moves[blockIdx.x], threadIdx.x, kThreads); }

template <class W>
__global__ void reduce_kernel(const ReduceTask* tasks) {
  run_reduce<W>(tasks[blockIdx.x], threadIdx.x, kThreads);
}

__global__ void checksum_kernel(const Words* data, std::uint64_t count, std::uint64_t* parts) {
  __shared__ std::uint64_t sums[kThreads];
  sums[threadIdx.x] = run_checksum(data, count, blockIdx.x * kThreads + threadIdx.x, kChecksumParts * kThreads);
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) parts[blockIdx.x] = sums[0];
}

template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), std::size_t blocks, cudaStream_t stream, Arguments... arguments) {
  void* pointers[] = {&arguments...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), static_cast<unsigned>(blocks), kThreads, pointers, 0,
                          stream);
}

}  // namespace

cudaError_t launch_moves(const Move* moves, std::size_t count, cudaStream_t stream) {
  return launch(move_kernel, count, stream, moves);
}

cudaError_t launch_reduce(Wide wide, const ReduceTask* tasks, std::size_t count, cudaStream_t stream) {
  return launch(with_wide_type(wide, []<class W>(W /*zero*/) { return &reduce_kernel<W>; }), count, stream, tasks);
}

cudaError_t launch_checksum(const Words* data, std::size_t count, std::uint64_t* parts, cudaStream_t stream) {
  return launch(checksum_kernel, kChecksumParts, stream, data, std::uint64_t{count}, parts);
}

}  // namespace dictcomm::detail::cuda
