#pragma once
#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "transports/membership/failure_detector.hpp"
#include "transports/ucx/ucx_options.hpp"

namespace dictcomm::detail {

/// Who the ranks of a group are, and their settings. It is plain data, and owns no link, thread or file.
struct World {
  int rank = 0;
  int size = 1;
  int seat = 0;             ///< the local rank before any split, which picks the device
  bool is_crowded = false;  ///< ranks of this host take turns on cores, so that spinning would hold a peer up
  std::vector<int> hosts;   ///< of each rank, numbered from 0 in the order in which they occur
  RankNames name;
  std::string net_devices;  ///< see UcxOptions
  Settings settings;
  std::function<void(std::string_view)> warn;
  std::function<bool()> interrupted;  ///< may be empty
  std::vector<int> members;           ///< see outer(); empty where the group is all of its communicator
  std::vector<int> originals;         ///< see original(); empty until there is a split or a recovery
  std::vector<int> lost;              ///< original ranks

  /// Some of these ranks, ascending and with this one among them, numbered anew.
  World of(const std::vector<int>& ranks) const;
  /// One of these ranks as its communicator counts it, which is how errors name it.
  int outer(int inner) const { return members.empty() ? inner : members[inner]; }
  /// What it was at connect().
  int original(int inner) const { return originals.empty() ? inner : originals[inner]; }

  int local_rank() const { return static_cast<int>(std::count(hosts.begin(), hosts.begin() + rank, hosts[rank])); }
  bool is_one_host() const { return std::ranges::count(hosts, 0) == size; }
  UcxOptions ucx_options() const { return {size, is_one_host(), false, net_devices}; }
  Roster roster(decltype(Roster::all_gather) all_gather, Time deadline) const {
    return {rank, hosts, name, std::move(all_gather), deadline, settings.shared.heartbeat_timeout()};
  }
};

}  // namespace dictcomm::detail
