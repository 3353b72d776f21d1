#include "runtime/connect.hpp"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/variables.hpp"
#include "base/waiting.hpp"
#include "runtime/core/journal.hpp"
#include "transports/bootstrap/bootstrap.hpp"
#include "transports/bootstrap/card.hpp"
#include "transports/bootstrap/host.hpp"
#include "transports/membership/socket_detector.hpp"
#include "transports/ucx/net_devices.hpp"
#include "transports/ucx/ucx_transport.hpp"

namespace dictcomm::detail {
namespace {

void keep_smallest(SharedSettings& ours, const SharedSettings& theirs) {
  using S = SharedSettings;
  for (const auto field : {&S::max_depth, &S::max_entries, &S::max_bytes, &S::direct_ranks, &S::mapped_ranks,
                           &S::eager_bytes, &S::chunk_bytes, &S::key_table_slots, &S::direct_speed, &S::heartbeat_ms}) {
    ours.*field = std::min(ours.*field, theirs.*field);
  }
  ours.device_path = std::min(ours.device_path, theirs.device_path);
}

/// Learns who and where the others are, and takes the smallest of their settings.
void exchange_cards(World& world, Bootstrap& bootstrap) {
  world.rank = bootstrap.rank();
  world.size = bootstrap.size();
  const std::vector<InterfaceAddress> own_addresses = outside_addresses();
  Card mine{world.settings.shared, host_identity(), host_name() + ", pid " + std::to_string(getpid()),
            network_identity()};
  for (const InterfaceAddress& own : own_addresses) mine.addresses.push_back(own.address.text());
  mine.cores = own_cores();
  std::set<std::string> taken_elsewhere;
  std::map<std::string, int> hosts;
  std::vector<std::string> processes;
  std::vector<Cores> on_this_host;
  for (const Bytes& bytes : bootstrap.all_gather(write_card(mine))) {
    const Card card = read_card(bytes);
    keep_smallest(world.settings.shared, card.settings);
    world.hosts.push_back(hosts.emplace(card.host, hosts.size()).first->second);
    processes.push_back(card.process);
    if (card.host == mine.host) on_this_host.push_back(card.cores);
    if (card.network != mine.network) taken_elsewhere.insert(card.addresses.begin(), card.addresses.end());
  }
  world.net_devices = choose_net_devices(own_addresses, taken_elsewhere);
  world.name = RankNames(std::move(processes));
  world.is_crowded = is_crowded(on_this_host);
  world.seat = world.local_rank();
  // The launcher's limit is for its whole job, and not for some ranks that connect among themselves.
  const std::optional<std::uint64_t> job_size = parse_count(variable("DICTCOMM_SIZE"));
  if (job_size && std::cmp_not_equal(*job_size, world.size)) world.settings.min_ranks = 1;
}

/// Starts UCX, and gives it the others' addresses.
std::unique_ptr<Transport> start_transport(const World& world, Bootstrap& bootstrap) {
  bool is_short = false;
  std::unique_ptr<Transport> transport = make_ucx_transport(world.ucx_options(), &is_short);
  Bytes mine = transport->address();
  mine.push_back(static_cast<std::byte>(is_short));
  std::vector<Bytes> addresses = bootstrap.all_gather(mine);
  std::vector<int> short_ranks;
  for (int rank = 0; rank < world.size; ++rank) {
    if (addresses[rank].empty()) throw_corrupt("a rank gave no UCX address");
    const bool says_short = addresses[rank].back() != std::byte{0};
    if (says_short && std::ranges::count(world.hosts, world.hosts[rank]) > 1) short_ranks.push_back(rank);
    addresses[rank].pop_back();
  }
  transport->set_peers(world.rank, std::move(addresses));
  if (world.rank == 0 && !short_ranks.empty()) {
    world.warn(world.name(short_ranks) +
               " found too little shared memory, and may use the network within the host too, which is slower; "
               "enlarge /dev/shm (docker run --shm-size) or kernel.shmall and kernel.shmmax");
  }
  return transport;
}

}  // namespace

GroupParts connect_world(const Config& config) {
  GroupParts parts;
  World& world = parts.world;
  world.settings = read_settings(config);
  world.warn = config.on_warning;
  if (!world.warn) {
    world.warn = [level = world.settings.log](std::string_view warning) {
      if (level >= LogLevel::warn) log_line("warning", warning);
    };
  }
  world.interrupted = config.interrupted;
  const Interruption interruption(config.interrupted);
  const Time deadline = deadline_in(world.settings.connect_timeout);
  const std::unique_ptr<Bootstrap> bootstrap = meet_peers(config, world.settings, world.warn);
  exchange_cards(world, *bootstrap);
  if (world.size == 1) return parts;
  parts.transport = start_transport(world, *bootstrap);
  const auto all_gather = [&bootstrap](ByteView mine) { return bootstrap->all_gather(mine); };
  parts.detector = make_socket_detector(world.roster(all_gather, deadline), bootstrap->local_address());
  parts.open_transport = [](const World& survivors) { return make_ucx_transport(survivors.ucx_options()); };
  return parts;
}

}  // namespace dictcomm::detail
