#include "transports/bootstrap/memory_limit.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "transports/bootstrap/cgroup.hpp"

namespace dictcomm::detail {

std::uint64_t memory_limit(const std::string& root) {
  auto least = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  for (const Cgroup& cgroup : enclosing_cgroups("memory", root)) {
    std::ifstream in(cgroup.folder + (cgroup.is_version_2 ? "memory.max" : "memory.limit_in_bytes"));
    if (std::uint64_t limit = 0; in >> limit) least = std::min(least, limit);  // "max" is no number
  }
  return least;
}

}  // namespace dictcomm::detail
