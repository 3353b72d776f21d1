#pragma once
#include "runtime/collectives/exchange.hpp"

namespace dictcomm::detail {

/// Broadcasts the outline of the root's dict. Once that fits on all ranks, its tensors follow in chunks.
void broadcast_in_place(Call& call, Exchange& exchange, Devices& devices, Dict& dict, const GatherOptions& options);

}  // namespace dictcomm::detail
