#pragma once
#include <memory>

#include "tests/simulator/network.hpp"
#include "transports/transport.hpp"

namespace dictcomm::sim {

/// Transports over the simulated network. They take every liberty that the contract of Transport allows, and report a
/// caller that takes one which it does not.
class DataLinks {
 public:
  struct Port;

  explicit DataLinks(Network& network);
  ~DataLinks();

  /// One for each process, with their peers set.
  std::vector<std::unique_ptr<detail::Transport>> connect(int processes);
  std::unique_ptr<detail::Transport> open(Process& process);
  /// Whether a rank has been given what lay in a sender's memory after that sender's call had failed.
  bool has_given_garbage() const { return has_given_garbage_; }

 private:
  class Transport;

  Network& network_;
  std::vector<std::unique_ptr<Port>> ports_;  // by address; they outlive their transports, as messages do
  bool has_given_garbage_ = false;
};

}  // namespace dictcomm::sim
