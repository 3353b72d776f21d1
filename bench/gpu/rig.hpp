#pragma once
// What all parts of the GPU benchmark share: this rank's device, and the way that a call is timed.
#include <cuda_runtime_api.h>

#include <dictcomm/communicator.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/contender.hpp"

namespace dictcomm::bench {

/// A part of the benchmark that this machine cannot run. It is no failure.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline bool lacks_direct_path(const Error& error) {
  return std::string_view(error.what()).find("set to direct, but there is none") != std::string_view::npos;
}

using Buffer = std::shared_ptr<std::byte>;
Buffer device_buffer(std::size_t size);
Buffer pinned_buffer(std::size_t size);
void check(cudaError_t status, const char* what);

struct Rig {
  int rank = 0;
  int size = 1;
  int device = 0;
  bool one_host = false;
  bool shares_gpu = false;  ///< whether any two ranks do
  cudaStream_t stream = nullptr;

  /// A further communicator over the same ranks, whose calls give up soon.
  Config config(DevicePath path = DevicePath::automatic) const;
  /// Adds a copy between any two kinds of memory to the stream.
  void copy(void* to, const void* from, std::size_t bytes) const;
  void finish() const;
  /// Pinned room for reading results back, until the next call of this.
  std::byte* readback(std::size_t bytes);
  /// Prints a line on rank 0.
  void say(const std::string& line) const;

 private:
  Buffer readback_;
  std::size_t readback_bytes_ = 0;
};

/// Every rank's text, in rank order.
std::vector<std::string> share_text(Communicator& comm, const std::string& text);
/// The first of the ranks' texts that is not empty, after its rank; empty if all are.
std::string first_complaint(Communicator& comm, const std::string& text);

double now();
double median(std::vector<double> samples);

struct Timing {
  double seconds = 0;  ///< the median, over the calls, of the slowest rank's time
  std::size_t calls = 0;
  std::int64_t wrong = 0;  ///< on all ranks, warm-up included
};
/// Lets the contenders take turns for about `budget` seconds, checks included, but for no fewer than three calls.
std::vector<Timing> take_turns(const Rig& rig, Communicator& comm, const std::vector<Contender*>& contenders,
                               double budget);

}  // namespace dictcomm::bench
