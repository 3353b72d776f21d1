#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/device/staging.hpp"
#include "runtime/device/verdict.hpp"

namespace dictcomm::detail {

/// Words that depend on the seed and on their position. None is zero.
std::vector<std::uint64_t> trial_pattern(std::uint64_t seed, std::size_t bytes);

/// One rank's part in a trial of a device path: a pattern to send to one peer, and room for another's.
/// Patterns differ by pair, by position and from trial to trial, and the room starts out poisoned, so that neither
/// stale nor misplaced data can pass. The comparison is made on the host.
class Probe {
 public:
  /// `to` or `from` is -1 for no such part. `nonce` is fresh, and the same on all ranks.
  Probe(Exchange& exchange, Gpu* gpu, int to, int from, std::uint64_t nonce);

  /// The pattern as several messages, large enough for UCX to use each of its protocols.
  std::vector<DeviceMessage> sends() const { return split(to_, source_); }
  std::vector<DeviceMessage> receives() const { return split(from_, target_); }
  /// Looks at what has arrived.
  Verdict judge();

 private:
  std::vector<DeviceMessage> split(int peer, const Memory& memory) const;
  std::vector<std::uint64_t> pattern(int from, int to) const;
  Memory place(const std::vector<std::uint64_t>& words);

  Exchange& exchange_;
  Gpu* gpu_;
  int to_;
  int from_;
  std::uint64_t nonce_;
  std::size_t bytes_;
  Memory source_;
  Memory target_;
};

}  // namespace dictcomm::detail
