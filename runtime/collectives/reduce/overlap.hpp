#pragma once
#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <dictcomm/tensor.hpp>

namespace dictcomm::detail {

/// How tensors share memory, by their positions in the list.
struct Overlaps {
  /// Each holds two or more identical views.
  std::vector<std::vector<std::size_t>> ties;
  /// Two tensors that share an element in any other way; one tensor twice, if its own elements coincide.
  std::optional<std::pair<std::size_t, std::size_t>> clash;
};

/// Exact: views that interleave without sharing a byte, such as two columns of a matrix, do not overlap.
Overlaps find_overlaps(std::span<const Tensor* const> tensors);

}  // namespace dictcomm::detail
