// How much of its host a process may use. `root` goes in front of /proc and /sys.
#pragma once
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace dictcomm::detail {

/// In bytes: the least of the host's memory and the limits of its cgroup (version 1 or 2) and that cgroup's ancestors.
std::uint64_t memory_limit(const std::string& root = "");

/// The processor time that a cgroup gives to all the processes in it.
struct CpuQuota {
  std::uint64_t cgroup;  ///< the same for all of a host's processes, whatever path each sees it under
  std::uint64_t millicores;
};

/// Where a rank may run, and for how much of the time.
struct Cores {
  std::vector<std::uint64_t> affinity{};  ///< a bit for each core; empty if unknown
  std::vector<CpuQuota> quotas{};
};

/// Those of the calling thread.
Cores own_cores(const std::string& root = "");

/// Whether some of a host's ranks must take turns: they are more than the cores that they are confined to, or than a
/// quota that they share. Ranks that are each bound to a core of their own are not crowded.
bool is_crowded(std::span<const Cores> ranks);

}  // namespace dictcomm::detail
