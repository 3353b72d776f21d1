#pragma once
#include <span>
#include <vector>

#include "runtime/collectives/reduce/tensor_job.hpp"
#include "runtime/device/devices.hpp"
#include "runtime/device/tensor_moves.hpp"

namespace dictcomm::detail {

/// Reduces tensors whose inputs and outputs are contiguous device memory, in chunks, with the bits of the host's
/// loops. All ranks call this together, and all have devices. Adds only the findings in this rank's own chunks.
void reduce_on_device(Group& group, DeviceLink* link, Queue& queue, std::span<const TensorJob> jobs,
                      Findings& findings);
/// The scratch memory that it takes for jobs of this ChunkCutter::cost in all.
std::size_t round_room(const Group& group, std::size_t cost);

/// For each of the queue's device's tensors, whether it holds no NaN and no infinity. Finishes the queue.
std::vector<bool> finite_on_device(Queue& queue, TensorList tensors);

}  // namespace dictcomm::detail
