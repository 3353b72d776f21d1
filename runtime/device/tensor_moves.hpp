#pragma once
// Tensors to, from and within a device, in a number of launches and copies that does not depend on how many they are.
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include <dictcomm/value.hpp>

#include "transports/cuda/queue.hpp"

namespace dictcomm::detail {

using TensorList = std::span<const Tensor* const>;

/// The bytes that the tensors take end to end, each aligned to kAlignment.
std::size_t packed_size(TensorList tensors);
Strided strided(const Tensor& tensor);
/// Queues the copies that lay the queue's device's tensors end to end.
void pack_on_device(Queue& queue, TensorList tensors, std::byte* packed);

/// Contiguous copies that share one new buffer on `to`, which is the host or the queue's device. The tensors are all
/// on the host or all on that device. Finishes the queue.
std::vector<Tensor> copy_tensors(Queue& queue, TensorList tensors, Device to);

/// The tensors themselves if contiguous, and otherwise copies in scratch memory, which the queue's later work may use.
std::vector<Tensor> contiguous_on_device(Queue& queue, TensorList tensors);

/// For each of the queue's device's tensors, whether it holds no NaN and no infinity. Finishes the queue.
std::vector<bool> finite_on_device(Queue& queue, TensorList tensors);

/// Replaces each tensor by what copy_tensors() gives, and keeps its tags.
void relocate(Queue& queue, std::span<Value* const> tensors, Device to);

/// Elements on the host, in row-major order, and the device tensor that is to hold them.
using WriteBack = std::pair<const std::byte*, const Tensor*>;
/// Finishes the queue.
void write_back(Queue& queue, std::span<const WriteBack> results);
/// The scratch memory that it takes for tensors of this packed size.
std::size_t write_back_room(std::size_t size);

/// The tensor's elements on the host, contiguous, after the work in `stream`.
Tensor readable(const Tensor& tensor, Stream stream);

/// Every tensor in a dict that is on the host, or every one that is not.
void find_tensors(Dict& dict, bool on_host, std::vector<Value*>& found);

}  // namespace dictcomm::detail
