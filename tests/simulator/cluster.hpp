#pragma once
#include <functional>

#include <dictcomm/communicator.hpp>

#include "runtime/core/group_parts.hpp"
#include "tests/simulator/control_links.hpp"
#include "tests/simulator/data_links.hpp"

namespace dictcomm::sim {

inline constexpr std::chrono::seconds kTimeout{4};

/// A network, and a real Communicator on a fiber for each of its processes.
class Cluster {
 public:
  Cluster(const std::vector<int>& hosts, const Weather& weather, std::uint64_t seed)
      : hosts_(hosts), network_(hosts, weather, seed) {}

  /// Runs `program` on each rank once all have connected, and tells whether all have ended within a minute. What it
  /// throws is a breach.
  bool run(const detail::SharedSettings& settings, const std::function<void(Process&, Communicator&)>& program);

  Network& network() { return network_; }
  ControlLinks& control() { return control_; }
  const DataLinks& data() const { return data_; }
  std::vector<std::string> breaches() const;

 private:
  std::vector<detail::GroupParts> connect(const detail::SharedSettings& settings);

  std::vector<int> hosts_;
  Network network_;
  DataLinks data_{network_};
  ControlLinks control_{network_};
  std::vector<std::string> escaped_;
};

}  // namespace dictcomm::sim
