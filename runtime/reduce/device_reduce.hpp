#pragma once
#include <span>
#include <vector>

#include "runtime/device/devices.hpp"
#include "runtime/device/tensor_moves.hpp"
#include "runtime/reduce/tensor_job.hpp"

namespace dictcomm::detail {

/// Reduces tensors whose inputs and outputs are contiguous device memory, by stripes, with the bits of the host's
/// loops. All ranks call this together, and all have devices. Adds only the findings in this rank's own pieces.
void reduce_on_device(Exchange& exchange, Devices& devices, Stream stream, std::span<const TensorJob> jobs,
                      Findings& findings);

/// For each of the queue's device's tensors, whether it holds no NaN and no infinity. Finishes the queue.
std::vector<bool> finite_on_device(Queue& queue, TensorList tensors);

/// The tensors themselves if contiguous, and otherwise copies on the same device. Finishes the queue if it makes any.
std::vector<Tensor> contiguous_on_device(Queue& queue, TensorList tensors);

}  // namespace dictcomm::detail
