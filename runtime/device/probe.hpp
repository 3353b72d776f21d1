#pragma once
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/device/devices.hpp"

namespace dictcomm::detail {

/// Words that depend on the seed and on their position. None is zero.
std::vector<std::uint64_t> trial_pattern(std::uint64_t seed, std::size_t bytes);

/// One rank's part in the trials of device paths: a pattern to send to one peer, and room for another's.
/// Patterns differ by pair, by position and from trial to trial, and the room starts out poisoned, so that neither
/// stale nor misplaced data can pass. The comparison is made on the host.
class Probe {
 public:
  /// A pattern goes as this many messages, the largest last, so that UCX uses each of its protocols.
  static constexpr int kParts = 3;

  /// Takes the memory for all trials. `gpu` is null on a rank without a device.
  Probe(Group& group, Gpu* gpu);

  /// Starts a trial. `to` or `from` is -1 for no such part. `nonce` is fresh, and the same on all ranks.
  void prepare(int to, int from, std::uint64_t nonce);
  std::size_t part_bytes(int part) const { return start_of(part + 1) - start_of(part); }
  // These give one message, or none for a peer of -1.
  std::vector<DeviceMessage> send(int to, int part) const { return message(to, 0, part); }
  std::vector<DeviceMessage> receive(int from, int part) const { return message(from, bytes_, part); }
  /// All parts of the pattern, and all the room.
  std::array<DeviceMessage, 2> whole() const {
    return {{{-1, {memory_.get(), bytes_}, memory_}, {from_, {memory_.get() + bytes_, bytes_}, memory_}}};
  }
  /// Looks at what has arrived in the first parts.
  Verdict judge(int parts = kParts);

 private:
  std::size_t start_of(int part) const;
  std::vector<DeviceMessage> message(int peer, std::size_t offset, int part) const;
  std::vector<std::uint64_t> pattern(int from, int to) const;
  void place(const std::vector<std::uint64_t>& words, std::size_t offset);

  Group& group_;
  Gpu* gpu_;
  std::size_t bytes_;
  Memory memory_;  // the source, then the target
  int from_ = -1;
  std::uint64_t nonce_ = 0;
};

}  // namespace dictcomm::detail
