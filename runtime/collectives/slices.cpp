#include "runtime/collectives/slices.hpp"

#include <algorithm>

#include "base/buffer_pool.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

/// The largest view of at most `most` elements that starts at the element `first`: some rows along one dimension.
Tensor slice(const Tensor& tensor, std::size_t first, std::size_t most) {
  if (first == 0 && tensor.numel() <= most) return tensor;
  const std::span<const std::int64_t> shape = tensor.shape();
  const Strides strides = tensor.strides();
  std::size_t dimension = shape.size() - 1;
  std::size_t row = 1;  // the elements of one step along it
  for (; dimension > 0 && row * shape[dimension] <= most && first % (row * shape[dimension]) == 0; --dimension)
    row *= shape[dimension];

  std::int64_t offset = 0;
  auto rest = static_cast<std::int64_t>(first);
  for (std::size_t d = shape.size(); d-- > 0; rest /= shape[d]) offset += rest % shape[d] * strides[d];
  std::vector<std::int64_t> extents(shape.begin() + static_cast<std::ptrdiff_t>(dimension), shape.end());
  extents[0] = static_cast<std::int64_t>(std::min(most / row, shape[dimension] - first / row % shape[dimension]));
  return Tensor::view(data_of(tensor) + offset * static_cast<std::int64_t>(item_size(tensor.dtype())), tensor.dtype(),
                      extents, std::span<const std::int64_t>(strides).subspan(dimension), tensor.device());
}

}  // namespace

std::vector<Tensor> Slicer::next() {
  std::vector<Tensor> slices;
  for (std::size_t used = 0; !tensors_.empty() && (slices.empty() || used + kAlignment <= chunk_bytes_);) {
    const Tensor& tensor = *tensors_[0];
    if (tensor.numel() != 0) {
      const std::size_t most = std::max<std::size_t>((chunk_bytes_ - used) / item_size(tensor.dtype()), 1);
      const Tensor& view = slices.emplace_back(slice(tensor, element_, most));
      used += round_up(view.byte_size(), kAlignment);
      element_ += view.numel();
    }
    if (element_ != tensor.numel()) break;  // so that a large tensor's slices stay whole rows
    tensors_ = tensors_.subspan(1);
    element_ = 0;
  }
  return slices;
}

}  // namespace dictcomm::detail
