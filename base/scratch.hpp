#pragma once
#include <cstddef>
#include <memory>
#include <vector>

#include <dictcomm/detail/byte_stream.hpp>

namespace dictcomm::detail {

/// Buffers that are handed out in turn and taken back all at once, so that a repeated call allocates nothing.
class Scratch {
 public:
  std::byte* take(std::size_t size) {
    if (used_ == buffers_.size()) buffers_.emplace_back();
    Buffer& buffer = buffers_[used_++];
    if (buffer.size < size) {
      bytes_ += size - buffer.size;
      buffer = {allocate_bytes(size), size};
    }
    return buffer.data.get();
  }
  void release() {
    used_ = 0;
    if (bytes_ > kKeptBytes) *this = {};
  }

 private:
  static constexpr std::size_t kKeptBytes = std::size_t{64} << 20;

  struct Buffer {
    std::unique_ptr<std::byte[]> data;
    std::size_t size = 0;
  };
  std::vector<Buffer> buffers_;
  std::size_t used_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace dictcomm::detail
