#pragma once
#include <span>

#include "runtime/collectives/reduce/reduce_scatter.hpp"
#include "runtime/device/devices.hpp"

namespace dictcomm::detail {

/// Reduces tensors whose inputs and outputs are contiguous device memory, with the bits of the host's loops. All ranks
/// call this together, and all have devices. Adds only the findings of this rank's own part.
void reduce_on_device(Group& group, ReduceScatter& steps, DeviceLink* link, Queue& queue,
                      std::span<const TensorJob> jobs, Findings& findings);
/// The scratch memory that it takes for jobs of this SlabCutter::cost in all.
std::size_t device_reduce_room(const Group& group, ReduceScatter& steps, std::size_t cost);

}  // namespace dictcomm::detail
