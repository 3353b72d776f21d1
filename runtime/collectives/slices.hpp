#pragma once
#include <span>
#include <vector>

#include <dictcomm/tensor.hpp>

namespace dictcomm::detail {

/// Cuts tensors into views, a chunk of them at a time. Where it cuts follows from dtypes and shapes alone, so ranks
/// whose tensors have other strides or devices cut alike.
class Slicer {
 public:
  /// The tensors must outlive this. No chunk is larger than `chunk_bytes`, unless one element with its padding is.
  Slicer(std::span<const Tensor* const> tensors, std::size_t chunk_bytes)
      : tensors_(tensors), chunk_bytes_(chunk_bytes) {}

  /// Empty once all elements have been given.
  std::vector<Tensor> next();

 private:
  std::span<const Tensor* const> tensors_;  // from the one that is being cut
  std::size_t chunk_bytes_;
  std::size_t element_ = 0;  // the first of that one, in row-major order, that has not been given
};

}  // namespace dictcomm::detail
