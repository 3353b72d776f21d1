#pragma once
#include <span>
#include <vector>

#include "runtime/device/probe.hpp"

namespace dictcomm::detail {

/// The arenas of the other ranks of a host, mapped through CUDA IPC for this rank's kernels to read.
class PeerArenas {
 public:
  /// All ranks call this together. It maps them, and then tries every pair with the probe.
  PeerArenas(Group& group, Gpu& gpu, Memory own, Probe& probe, std::uint64_t nonce);

  /// The same on all ranks: `direct` if every rank can read every other's, and otherwise the first reason why not.
  Verdict verdict() const { return verdict_; }
  /// Of each rank, this one included.
  std::span<std::byte* const> all() const { return arenas_; }

 private:
  bool map();
  Verdict try_pairs(Probe& probe, int shift, std::uint64_t nonce);
  Verdict agree(Verdict mine);

  Group& group_;
  Gpu& gpu_;
  Memory own_;
  Disposal disposal_;
  DeviceStream stream_;
  std::vector<std::byte*> arenas_;
  Verdict verdict_;
};

}  // namespace dictcomm::detail
