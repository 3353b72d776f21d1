#pragma once
#include <memory>

#include "tests/simulator/network.hpp"
#include "transports/membership/failure_detector.hpp"

namespace dictcomm::sim {

/// Drives the library's failure detector over the simulated network, as socket_detector.cpp does over sockets.
class ControlLinks {
 public:
  explicit ControlLinks(Network& network);
  ~ControlLinks();

  /// One for each process, with their first links made.
  std::vector<std::unique_ptr<detail::FailureDetector>> connect(const detail::RankNames& names,
                                                                Timeout heartbeat_timeout);
  /// Is called whenever a rank sends a message to its neighbours.
  void observe(std::function<void(const detail::control::Message&)> observer) { observer_ = std::move(observer); }

 private:
  class Detector;
  struct Listener;
  struct Socket;

  Network& network_;
  std::function<void(const detail::control::Message&)> observer_;
  // They outlive their detectors, as messages do.
  std::vector<std::unique_ptr<Listener>> listeners_;  // by address
  std::vector<std::unique_ptr<Socket>> sockets_;
};

}  // namespace dictcomm::sim
