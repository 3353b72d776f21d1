#pragma once
#include <memory>

#include "transports/transport.hpp"
#include "transports/ucx/ucx_options.hpp"

namespace dictcomm::detail {

/// Tagged messages over UCP, which picks shared memory or the network for each peer.
/// Null if CUDA memory is asked for and this UCX cannot carry it. Throws `bootstrap`.
/// Sets `lacks_shared_memory` to whether the host had too little of that, so that it may go unused.
std::unique_ptr<Transport> make_ucx_transport(const UcxOptions& options, bool* lacks_shared_memory = nullptr);

}  // namespace dictcomm::detail
