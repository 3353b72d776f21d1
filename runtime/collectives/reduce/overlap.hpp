#pragma once
#include <cstddef>
#include <cstdint>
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

/// Proves in one pass that contiguous tensors share no memory, if they lie in the order in which they did last time.
class QuickOverlapCheck {
 public:
  void clear() {
    ranges_.clear();
    are_contiguous_ = true;
  }
  void add(const void* data, std::size_t bytes, bool is_contiguous) {
    const auto begin = reinterpret_cast<std::uintptr_t>(data);
    if (bytes != 0) ranges_.emplace_back(begin, begin + bytes);
    are_contiguous_ &= is_contiguous;
  }
  /// False if it takes find_overlaps() to tell.
  bool are_separate();

 private:
  std::vector<std::pair<std::uintptr_t, std::uintptr_t>> ranges_;
  std::vector<std::uint32_t> by_address_;  // positions in ranges_, as last sorted
  bool are_contiguous_ = true;
};

}  // namespace dictcomm::detail
