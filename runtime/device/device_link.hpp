#pragma once
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/device/direct_link.hpp"
#include "runtime/device/probe.hpp"
#include "runtime/device/staging.hpp"
#include "runtime/device/verdict.hpp"

namespace dictcomm::detail {

/// Moves device memory between ranks, and trusts no path unseen. A pair of ranks goes direct only after a probe has
/// crossed it intact, and faster than through the host, and for as long as every payload's checksum matches; otherwise
/// it is staged. All ranks know all verdicts.
class DeviceLink {
 public:
  /// All ranks call this together, in a world of two or more. `gpu` is null on one without a device. Throws `device`.
  DeviceLink(Group& group, Gpu* gpu, Probe probe);

  /// All ranks call this together, with at most one message each way for a peer. `largest` is the size of the largest
  /// message between any ranks. On return, what was received is complete and right.
  void transfer(DeviceMessages sends, DeviceMessages receives, std::size_t largest);

  bool has_device(int rank) const { return has_device_[rank]; }
  bool all_have_devices() const { return std::ranges::count(has_device_, false) == 0; }
  Verdict verdict(int from, int to) const { return verdicts_[index(from, to)]; }
  /// Of what this rank sends to the peer: "direct (cuda_ipc)", or "staged: " and why.
  std::string path(int peer) const;
  /// What the constructor spent on probes, without starting UCX or pinning memory.
  std::chrono::nanoseconds probe_time() const { return probe_time_; }

 private:
  std::size_t index(int from, int to) const { return static_cast<std::size_t>(from) * has_device_.size() + to; }
  std::uint64_t meet();
  void start_direct();
  void demote(int from, int to, Verdict found);
  void probe_staged(Probe& probe, int shift, std::uint64_t nonce);
  void probe_direct(Probe& probe, int shift, std::uint64_t nonce);
  void race(const Probe& probe, int shift, bool within_hosts);
  bool transfer_direct(DeviceMessages sends, DeviceMessages receives, std::size_t largest);
  void report_faults();

  Group& group_;
  Gpu* gpu_;
  std::vector<bool> has_device_;
  std::vector<Verdict> verdicts_;
  bool any_direct_ = false;
  // Up to here, the checksums and their exchanges would cost more than staging does.
  std::size_t largest_staged_ = group_.settings().eager_bytes;
  bool has_warned_ = false;
  std::chrono::nanoseconds probe_time_{};
  std::optional<Staging> staging_;
  std::optional<DirectLink> direct_;
};

}  // namespace dictcomm::detail
