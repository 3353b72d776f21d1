#pragma once
#include <functional>
#include <memory>
#include <vector>

#include "runtime/device/staging.hpp"

namespace dictcomm::detail {

/// Device memory through CUDA-aware UCX, on a worker of its own. It checks nothing: DeviceLink does.
class DirectLink {
 public:
  /// All ranks call this together. `gpu` is null on one that is to take no part.
  DirectLink(Exchange& exchange, Gpu* gpu);
  DirectLink(const DirectLink&) = delete;
  DirectLink& operator=(const DirectLink&) = delete;
  ~DirectLink();

  /// Whether the rank has a device and a UCX that can carry its memory.
  bool reaches(int rank) const { return capable_[rank]; }
  std::string transports(int peer) const { return transport_ ? transport_->path(peer) : ""; }

  struct Outcome {
    std::vector<int> stuck;         ///< the ranks that gave up waiting; if any did, this link must not be used again
    std::vector<int> awaited;       ///< the peers that this rank was still waiting for
    std::vector<ByteView> reports;  ///< of all ranks, until the next round
  };
  /// All ranks call this together. Once this rank's messages are done it calls `arrived`; then or when its patience is
  /// short it shares what `report` writes, until all are done or one gives up.
  Outcome transfer(DeviceMessages sends, DeviceMessages receives, const std::function<void()>& arrived,
                   const std::function<void(ByteWriter&)>& report);

 private:
  bool progress_for(std::chrono::milliseconds window);

  Exchange& exchange_;
  Gpu* gpu_;
  std::unique_ptr<Transport> transport_;
  std::vector<bool> capable_;
  std::vector<Memory> sources_;  // of unfinished sends
  bool in_flight_ = false;
};

}  // namespace dictcomm::detail
