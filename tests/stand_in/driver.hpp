// The inside of a stand-in for libcuda, which forgives less than a GPU does. Device memory starts as garbage, and
// faults when the host touches it. A stream's work runs only once something waits for it, or has polled it twice.
#pragma once
#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "tests/stand_in/control.hpp"

namespace dictcomm::stand_in {

struct Lane;

/// A place in a stream.
struct Mark {
  std::shared_ptr<Lane> lane;
  std::uint64_t position = 0;
};

/// A stream.
struct Lane {
  struct Work {
    std::function<bool()> finish;  ///< false if it cannot yet
    std::vector<Mark> after;
    bool is_callback;
  };

  int device;
  bool is_blocking;  ///< takes turns with the default stream
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  std::deque<Work> work{};
  std::uint64_t done = 0;
};

/// A device's primary context.
struct Context {
  int device = 0;
  int retains = 0;
  unsigned flags = CU_CTX_MAP_HOST;
  std::vector<std::shared_ptr<Lane>> lanes;  ///< the default stream first
};

struct Driver {
  std::mutex mutex;
  int version = CUDA_VERSION;
  int architecture = 90;
  Settings settings;
  Counts counts;
  std::array<Context, kDevices> contexts;
};
Driver& driver();

/// Makes the call return `status` unless `holds`.
void expect(bool holds, CUresult status);
/// Ends the process unless `holds`, for what CUDA leaves undefined.
void require(bool holds, const char* what);

/// Runs the body of a call, alone. All that follows is for such bodies.
CUresult call(const std::function<void()>& body);
/// The calling thread's.
Context& current();

std::shared_ptr<Lane> lane_of(CUstream stream);
Mark enqueue(CUstream stream, std::function<bool()> finish);
bool is_reached(const Mark& mark);
void wait_for_stream(CUstream stream);
void wait_for_device();
/// For the calls that spoil a capture on any thread, unless theirs has relaxed that rule.
void forbid_during_capture();

/// Lets a kernel on `device` use these bytes, and the rest of their allocation, until close_memory().
void open_memory(int device, const void* data, std::size_t size);
struct Access {
  const std::byte* data;
  std::size_t size;
  bool is_read;
};
/// The same for all of a launch. Another process's memory shows what the link delivers; false while that is nothing.
bool open_accesses(int device, std::span<const Access> accesses);
/// Whether that is pinned memory which a kernel would get wrong.
bool is_out_of_reach(const void* data);
void close_memory();

}  // namespace dictcomm::stand_in
