#pragma once
#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "runtime/device/devices.hpp"

namespace dictcomm::detail {

/// Device memory through CUDA-aware UCX, on a worker of its own. UCX sees only one arena, with a lane out and a lane
/// in for each peer, so peers map one block once. The kernels that fill and empty the lanes take checksums on the way.
class DirectLink {
 public:
  /// All ranks call this together. `gpu` is null on one that is to take no part.
  DirectLink(Group& group, Gpu* gpu);
  DirectLink(const DirectLink&) = delete;
  DirectLink& operator=(const DirectLink&) = delete;
  ~DirectLink();

  /// `direct` if the rank can take part, and otherwise why not.
  Verdict readiness(int rank) const { return readiness_[rank]; }
  /// The cause of the first `cannot_start`, after its rank; empty if there is none.
  const std::string& trouble() const { return trouble_; }
  std::string transports(int peer) const { return transport_ != nullptr ? transport_->path(peer) : ""; }
  const Memory& arena() const { return arena_; }

  struct Outcome {
    std::vector<int> stuck{};    ///< the ranks that gave up waiting; if any did, this link must not be used again
    std::vector<int> awaited{};  ///< the peers that this rank was still waiting for
    std::vector<std::pair<int, int>> damaged{};  ///< from and to, where the checksums differ
  };
  /// As DeviceLink::transfer. In a probe, a target keeps its bytes where nothing arrives.
  Outcome transfer(DeviceMessages sends, DeviceMessages receives, std::size_t largest, bool is_probe = false);

 private:
  /// A message's part in one round.
  struct Chunk {
    int peer;
    std::span<std::byte> bytes;
    std::span<std::byte> lane;
    std::uint64_t checksum = 0;
  };

  Verdict start();
  std::vector<Chunk> cut(DeviceMessages messages, std::size_t offset, std::size_t first_lane) const;
  Outcome carry(std::span<const Chunk> sends, std::span<const Chunk> receives);
  bool progress_for(std::chrono::milliseconds window);
  std::vector<std::pair<int, int>> compare(std::span<const std::uint64_t> mine);

  Group& group_;
  Gpu* gpu_;
  std::size_t lane_bytes_;
  Disposal disposal_;
  Memory arena_;
  Transport* transport_ = nullptr;  // the disposal's
  std::optional<DeviceStream> stream_;
  std::vector<Verdict> readiness_;
  std::string trouble_;
  std::shared_ptr<bool> in_flight_ = std::make_shared<bool>();  // the transport's deleter reads it
};

}  // namespace dictcomm::detail
