#include "transports/bootstrap/memory_limit.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace dictcomm::detail {
namespace {

// A container often has only the tail of `group` mounted, so a missing file is no fault. Neither is "max".
std::uint64_t least_limit(const std::string& mount, const std::string& group, const char* file) {
  std::uint64_t least = UINT64_MAX;
  const std::string folder = group + '/';
  for (std::size_t slash = folder.find('/'); slash != std::string::npos; slash = folder.find('/', slash + 1)) {
    std::ifstream in(mount + folder.substr(0, slash + 1) + file);
    if (std::uint64_t limit = 0; in >> limit) least = std::min(least, limit);
  }
  return least;
}

}  // namespace

std::uint64_t memory_limit(const std::string& root) {
  auto limit = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  std::ifstream in(root + "/proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(in, id, ':') && std::getline(in, controllers, ':') && std::getline(in, group);) {
    if (controllers.empty()) {
      limit = std::min(limit, least_limit(root + "/sys/fs/cgroup", group, "memory.max"));
    } else if (controllers.find("memory") != std::string::npos) {
      limit = std::min(limit, least_limit(root + "/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"));
    }
  }
  return limit;
}

}  // namespace dictcomm::detail
