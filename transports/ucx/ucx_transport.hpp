#pragma once
#include <functional>
#include <memory>

#include "transports/transport.hpp"
#include "transports/ucx/ucx_options.hpp"

namespace dictcomm::detail {

/// Tagged messages over UCP, which picks shared memory or the network for each peer.
/// Throws `bootstrap`.
/// Sets `lacks_shared_memory` to whether the host had too little of that, so that it may go unused.
std::unique_ptr<Transport> make_ucx_transport(const UcxOptions& options, bool* lacks_shared_memory = nullptr);

/// The same for messages that lie in one block of the current CUDA device's memory, which must outlive it. `block` is
/// called only if this UCX carries such memory. Null if it does not, or if the block is empty. Throws `bootstrap`.
std::unique_ptr<Transport> make_cuda_transport(UcxOptions options, const std::function<std::span<std::byte>()>& block);

}  // namespace dictcomm::detail
