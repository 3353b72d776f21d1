#pragma once
#include <cuda_runtime_api.h>

#include "transports/device/work.hpp"

// The launches behind Accelerator's, on the current device.
namespace dictcomm::detail::cuda {

cudaError_t launch_moves(const Move* moves, std::size_t count, cudaStream_t stream);
cudaError_t launch_reduce(Wide wide, const ReduceTask* tasks, std::size_t count, cudaStream_t stream);
cudaError_t launch_checksum(const Words* data, std::size_t count, std::uint64_t* parts, cudaStream_t stream);

}  // namespace dictcomm::detail::cuda
