#include "base/limits.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <map>
#include <set>

namespace dictcomm::detail {
namespace {

using Mask = std::vector<std::uint64_t>;

constexpr std::size_t kMostCores = 8192;  // that Linux can be built for

struct Cgroup {
  std::string folder;  ///< with a slash at its end
  bool is_version_2;
};

/// This process's cgroups for a controller such as "cpu", and their ancestors. A container often has only the tail of
/// a path mounted, so a folder may not exist.
std::vector<Cgroup> enclosing_cgroups(std::string_view controller, const std::string& root) {
  std::vector<Cgroup> found;
  std::ifstream in(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(in, id, ':') && std::getline(in, controllers, ':') && std::getline(in, path);) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && (',' + controllers + ',').find(fmt::format(",{},", controller)) == std::string::npos) continue;
    const std::string mount = fmt::format("{}/sys/fs/cgroup/{}", root, is_version_2 ? "" : controller);
    if (!path.ends_with('/')) path += '/';
    for (std::size_t slash = path.find('/'); slash != std::string::npos; slash = path.find('/', slash + 1)) {
      found.push_back({mount + path.substr(0, slash + 1), is_version_2});
    }
  }
  return found;
}

Mask own_affinity() {
  Mask mask(kMostCores / 64);
  if (sched_getaffinity(0, kMostCores / 8, reinterpret_cast<cpu_set_t*>(mask.data())) != 0) return {};
  while (!mask.empty() && mask.back() == 0) mask.pop_back();
  return mask;
}

bool is_within(const Mask& part, const Mask& whole) {
  for (std::size_t i = 0; i < part.size(); ++i) {
    if ((part[i] & ~(i < whole.size() ? whole[i] : 0)) != 0) return false;
  }
  return !part.empty();
}

bool lack_cores(std::span<const Cores> ranks) {
  std::set<Mask> masks;
  Mask all;
  for (const Cores& rank : ranks) {
    masks.insert(rank.affinity);
    all.resize(std::max(all.size(), rank.affinity.size()));
    for (std::size_t i = 0; i < rank.affinity.size(); ++i) all[i] |= rank.affinity[i];
  }
  masks.insert(all);
  return std::ranges::any_of(masks, [ranks](const Mask& mask) {
    std::ptrdiff_t cores = 0;
    for (const std::uint64_t word : mask) cores += std::popcount(word);
    return std::ranges::count_if(ranks, [&](const Cores& rank) { return is_within(rank.affinity, mask); }) > cores;
  });
}

bool lack_time(std::span<const Cores> ranks) {
  std::map<std::uint64_t, std::uint64_t> wanted;
  for (const Cores& rank : ranks) {
    for (const CpuQuota& quota : rank.quotas) {
      wanted[quota.cgroup] += 1000;
      if (wanted[quota.cgroup] > quota.millicores) return true;
    }
  }
  return false;
}

}  // namespace

std::uint64_t memory_limit(const std::string& root) {
  auto least = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  for (const Cgroup& cgroup : enclosing_cgroups("memory", root)) {
    std::ifstream in(cgroup.folder + (cgroup.is_version_2 ? "memory.max" : "memory.limit_in_bytes"));
    if (std::uint64_t limit = 0; in >> limit) least = std::min(least, limit);  // "max" is no number
  }
  return least;
}

Cores own_cores(const std::string& root) {
  Cores cores{own_affinity()};
  for (const Cgroup& cgroup : enclosing_cgroups("cpu", root)) {
    std::int64_t time = 0;  // no limit is "max" or -1
    std::int64_t period = 0;
    if (cgroup.is_version_2) {
      std::ifstream(cgroup.folder + "cpu.max") >> time >> period;
    } else {
      std::ifstream(cgroup.folder + "cpu.cfs_quota_us") >> time;
      std::ifstream(cgroup.folder + "cpu.cfs_period_us") >> period;
    }
    struct stat folder {};
    if (time <= 0 || period <= 0 || stat(cgroup.folder.c_str(), &folder) != 0) continue;
    cores.quotas.push_back(
        {folder.st_ino, static_cast<std::uint64_t>(time) * 1000 / static_cast<std::uint64_t>(period)});
  }
  return cores;
}

bool is_crowded(std::span<const Cores> ranks) { return lack_cores(ranks) || lack_time(ranks); }

}  // namespace dictcomm::detail
