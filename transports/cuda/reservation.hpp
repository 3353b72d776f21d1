#pragma once
#include <algorithm>
#include <cstddef>
#include <utility>

#include <dictcomm/detail/byte_stream.hpp>

#include "transports/cuda/accelerator.hpp"

namespace dictcomm::detail {

/// A block that is handed out in parts.
class Reservation {
 public:
  static constexpr std::size_t kAlignment = 64;

  Reservation() = default;
  Reservation(Memory block, std::size_t size) : block_(std::move(block)), size_(size) {}
  /// Null if it does not fit.
  Memory take(std::size_t size) {
    if (!block_ || size > size_ - used_) return nullptr;
    return {block_, block_.get() + std::exchange(used_, std::min(size_, round_up(used_ + size, kAlignment)))};
  }
  const Memory& block() const { return block_; }

 private:
  Memory block_;
  std::size_t size_ = 0;
  std::size_t used_ = 0;
};

}  // namespace dictcomm::detail
