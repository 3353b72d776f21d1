#pragma once
#include "runtime/gather.hpp"

namespace dictcomm::detail {

/// broadcast_in_place: receives the root's dict apart, and writes it into `dict` once it fits on all ranks.
void overwrite_from_root(Call& call, Gatherer& gatherer, Devices& devices, Dict& dict, const GatherOptions& options);

}  // namespace dictcomm::detail
