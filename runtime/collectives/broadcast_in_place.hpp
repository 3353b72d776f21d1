#pragma once
#include "runtime/collectives/gather.hpp"

namespace dictcomm::detail {

/// broadcast_in_place: receives the root's dict apart, and writes it into `dict` once it fits on all ranks.
void broadcast_in_place(Call& call, Gatherer& gatherer, Devices& devices, Dict& dict, const GatherOptions& options);

}  // namespace dictcomm::detail
