#include "tests/simulator/cluster.hpp"

#include <fmt/format.h>

#include "runtime/state.hpp"

namespace dictcomm::sim {

bool Cluster::run(const detail::SharedSettings& settings, const std::function<void(Process&, Communicator&)>& program) {
  Scheduler& scheduler = network_.scheduler();
  std::vector<detail::GroupParts> parts = connect(settings);
  std::size_t connected = 0;
  Scheduler::Waiters awaiting_all;
  for (int rank = 0; rank < std::ssize(hosts_); ++rank) {
    scheduler.spawn([&, rank] {
      try {
        Communicator comm = detail::CommunicatorAccess::make(std::move(parts[rank]));
        // Faults strike calls, and not connect().
        ++connected < hosts_.size() ? scheduler.wait(awaiting_all, kNever) : scheduler.notify(awaiting_all);
        program(network_.process(rank), comm);
      } catch (const std::exception& error) {
        escaped_.push_back(fmt::format("rank {}: {}", rank, error.what()));
      }
    });
  }
  return scheduler.run(kStart + std::chrono::minutes(1));
}

std::vector<std::string> Cluster::breaches() const {
  std::vector<std::string> all = network_.breaches();
  all.insert(all.end(), escaped_.begin(), escaped_.end());
  return all;
}

/// In place of the bootstrap.
std::vector<detail::GroupParts> Cluster::connect(const detail::SharedSettings& settings) {
  detail::World world;
  world.size = static_cast<int>(hosts_.size());
  world.is_crowded = true;  // nothing changes while a fiber spins
  world.hosts = hosts_;
  std::vector<std::string> processes;
  processes.reserve(world.size);
  for (const int host : world.hosts) processes.push_back(fmt::format("host{}", host));
  world.name = detail::RankNames(std::move(processes));
  world.settings.timeout = world.settings.connect_timeout = kTimeout;
  world.settings.pool_bytes = 0;
  world.settings.shared = settings;
  world.settings.own_max_bytes = settings.max_bytes;
  world.settings.own_max_entries = settings.max_entries;
  world.warn = [](std::string_view /*warning*/) {};

  std::vector<detail::GroupParts> parts;
  for (; world.rank < world.size; ++world.rank) {
    Process& process = network_.process(world.rank);
    world.interrupted = [&process] { return process.is_dead(); };  // ends the waits that no transport would
    const auto open_transport = [this, &process](const detail::World& /*survivors*/) { return data_.open(process); };
    parts.push_back({.world = world, .clock = &process, .open_transport = open_transport});
  }
  if (world.size == 1) return parts;
  auto transports = data_.connect(world.size);
  auto detectors = control_.connect(world.name, settings.heartbeat_timeout());
  for (int rank = 0; rank < world.size; ++rank) {
    parts[rank].transport = std::move(transports[rank]);
    parts[rank].detector = std::move(detectors[rank]);
  }
  return parts;
}

}  // namespace dictcomm::sim
