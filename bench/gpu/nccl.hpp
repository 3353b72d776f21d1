#pragma once
#include <cstddef>
#include <memory>
#include <string>

#include "bench/gpu/rig.hpp"

namespace dictcomm::bench {

/// NCCL, loaded at run time so that the benchmark starts without it. Its calls only add work to the rig's stream.
class Nccl {
 public:
  /// All ranks call this together. Throws Unavailable on all if NCCL is missing, refuses or stalls on any.
  Nccl(const Rig& rig, Communicator& comm);

  std::string version() const;
  /// Sums f32 or f64 elements in place.
  void all_reduce(std::byte* data, std::size_t bytes, DType dtype) const;
  void all_gather(const std::byte* mine, std::byte* all, std::size_t bytes) const;
  void close();

  /// Whether a thread was left inside NCCL, so that the process must end without running destructors.
  static bool has_stalled();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace dictcomm::bench
