#pragma once
#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <dictcomm/config.hpp>

#include "base/settings.hpp"
#include "runtime/core/journal.hpp"
#include "transports/membership/failure_detector.hpp"
#include "transports/transport.hpp"
#include "transports/ucx/ucx_options.hpp"

namespace dictcomm::detail {

/// What connect() settles: who the ranks are, the settings they share, and the way to reach them.
struct World {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int seat = 0;             ///< the local rank before any split, which picks the device
  bool is_crowded = false;  ///< ranks of this host take turns on cores, so that spinning would hold a peer up
  Settings settings;
  std::vector<std::string> processes;          ///< such as "node-b, pid 4711"
  std::vector<int> hosts;                      ///< of each rank: the lowest rank on its host
  std::string net_devices;                     ///< see UcxOptions
  std::optional<SocketAddress> local_address;  ///< see Bootstrap
  std::function<void(std::string_view)> warn;
  std::function<bool()> interrupted;          ///< may be empty
  std::unique_ptr<Journal> journal;           ///< only if asked for
  std::unique_ptr<Transport> transport;       ///< none in a world of one
  std::unique_ptr<FailureDetector> detector;  ///< likewise

  /// "rank 2 (node-b, pid 4711)", or "ranks 2-4".
  std::string name(const std::vector<int>& ranks) const;

  Error interruption() const { return {Errc::peer_aborted, name({rank}) + " was interrupted", {rank}}; }

  UcxOptions ucx_options() const { return {size, std::ranges::count(hosts, 0) == size, false, net_devices}; }
};

World connect_world(const Config& config);
/// Completes a world that has its settings, `warn` and `journal`.
void link_world(World& world, Bootstrap& bootstrap, FailureDetector::Clock::time_point deadline);

}  // namespace dictcomm::detail
