#pragma once
#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include <dictcomm/error.hpp>

struct CUstream_st;  // what cudaStream_t points to

namespace dictcomm {
namespace detail {
struct DeviceMemory;
}

/// Where a tensor's memory lies.
class DICTCOMM_API Device {
 public:
  Device() = default;  ///< the host
  /// Throws `invalid_argument` for a negative index. It starts no driver.
  static Device cuda(int index);
  bool is_host() const { return index_ < 0; }
  int index() const { return index_; }  ///< -1 for the host
  friend bool operator==(Device a, Device b) { return a.index_ == b.index_; }

 private:
  friend struct detail::DeviceMemory;
  const detail::DeviceMemory* memory_ = nullptr;  // what allocates and reads its memory; none for the host
  int index_ = -1;
};

/// A cudaStream_t; by default the default stream.
struct Stream {
  constexpr Stream(CUstream_st* stream = nullptr) : handle(stream) {}
  CUstream_st* handle;
};

/// Gives the device memory for a result: aligned to 16 bytes, and free for use after the work that is in `stream`.
/// Null leaves that to dictcomm's own pool, and an exception becomes `limit_exceeded`. An async call runs it on the
/// library's thread, with the library's stream. The memory is let go of once no stream can be using it, on any thread.
using DeviceAllocator = std::function<std::shared_ptr<void>(std::size_t bytes, Device device, Stream stream)>;

}  // namespace dictcomm
