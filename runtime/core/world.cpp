#include "runtime/core/world.hpp"

#include <unistd.h>

#include <algorithm>

#include <map>
#include <set>
#include <system_error>

#include "base/rank_list.hpp"
#include "base/waiting.hpp"
#include "transports/bootstrap/bootstrap.hpp"
#include "transports/bootstrap/card.hpp"
#include "transports/bootstrap/host.hpp"
#include "transports/ucx/net_devices.hpp"
#include "transports/ucx/ucx_transport.hpp"

namespace dictcomm::detail {
namespace {

void keep_smallest(SharedSettings& ours, const SharedSettings& theirs) {
  using S = SharedSettings;
  for (const auto field : {&S::max_depth, &S::max_entries, &S::max_bytes, &S::direct_ranks, &S::mapped_ranks,
                           &S::eager_bytes, &S::chunk_bytes, &S::key_table_slots, &S::direct_speed}) {
    ours.*field = std::min(ours.*field, theirs.*field);
  }
  ours.device_path = std::min(ours.device_path, theirs.device_path);
}

/// Starts UCX, and gives it the others' addresses.
void start_transport(World& world, Bootstrap& bootstrap) {
  bool is_short = false;
  world.transport = make_ucx_transport(world.ucx_options(), &is_short);
  Bytes mine = world.transport->address();
  mine.push_back(static_cast<std::byte>(is_short));
  std::vector<Bytes> addresses = bootstrap.all_gather(mine);
  std::vector<int> short_ranks;
  for (int rank = 0; rank < world.size; ++rank) {
    if (addresses[rank].empty()) throw_corrupt("a rank gave no UCX address");
    const bool says_short = addresses[rank].back() != std::byte{0};
    if (says_short && std::ranges::count(world.hosts, world.hosts[rank]) > 1) short_ranks.push_back(rank);
    addresses[rank].pop_back();
  }
  world.transport->set_peers(world.rank, std::move(addresses));
  if (world.rank != 0 || short_ranks.empty()) return;
  world.warn(world.name(short_ranks) +
             " found too little shared memory, and may use the network within the host too, which is slower; "
             "enlarge /dev/shm (docker run --shm-size) or kernel.shmall and kernel.shmmax");
}

}  // namespace

std::string World::name(const std::vector<int>& ranks) const {
  return rank_list(ranks) + (ranks.size() == 1 ? " (" + processes[ranks[0]] + ")" : "");
}

World connect_world(const Config& config) {
  World world;
  world.settings = read_settings(config);
  world.warn = config.on_warning;
  if (!world.warn) {
    world.warn = [level = world.settings.log](std::string_view warning) {
      if (level >= LogLevel::warn) log_line("warning", warning);
    };
  }
  world.interrupted = config.interrupted;
  const Interruption interruption(config.interrupted);
  world.journal = Journal::open(world.settings);
  const auto deadline = deadline_in(world.settings.connect_timeout);
  link_world(world, *meet_peers(config, world.settings, world.warn), deadline);
  return world;
}

void link_world(World& world, Bootstrap& bootstrap, FailureDetector::Clock::time_point deadline) {
  world.rank = bootstrap.rank();
  world.size = bootstrap.size();
  const std::vector<InterfaceAddress> own_addresses = outside_addresses();
  Card mine{world.settings.shared, host_identity(), host_name() + ", pid " + std::to_string(getpid()),
            network_identity()};
  for (const InterfaceAddress& own : own_addresses) mine.addresses.push_back(own.address.text());
  mine.cores = own_cores();
  std::set<std::string> taken_elsewhere;
  std::map<std::string, int> hosts;
  std::vector<Cores> on_this_host;
  for (const Bytes& bytes : bootstrap.all_gather(write_card(mine))) {
    const Card card = read_card(bytes);
    keep_smallest(world.settings.shared, card.settings);
    world.hosts.push_back(hosts.emplace(card.host, world.hosts.size()).first->second);
    world.processes.push_back(card.process);
    if (card.host == mine.host) on_this_host.push_back(card.cores);
    if (card.network != mine.network) taken_elsewhere.insert(card.addresses.begin(), card.addresses.end());
  }
  world.net_devices = choose_net_devices(own_addresses, taken_elsewhere);
  world.local_rank =
      static_cast<int>(std::count(world.hosts.begin(), world.hosts.begin() + world.rank, world.hosts[world.rank]));
  world.is_crowded = is_crowded(on_this_host);
  world.seat = world.local_rank;
  world.local_address = bootstrap.local_address();
  if (world.journal) world.journal->placed(world.rank, world.local_rank);
  if (world.size == 1) return;
  start_transport(world, bootstrap);
  std::vector<std::string> names;
  names.reserve(world.size);
  for (int rank = 0; rank < world.size; ++rank) names.push_back(world.name({rank}));
  try {
    world.detector = std::make_unique<FailureDetector>(bootstrap, world.hosts, std::move(names), deadline);
  } catch (const std::system_error& error) {
    throw Error(Errc::bootstrap, world.name({world.rank}) + " cannot open its control sockets: " + error.what(),
                {world.rank});
  }
}

}  // namespace dictcomm::detail
