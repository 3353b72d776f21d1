#include "transports/bootstrap/cgroup.hpp"

#include <fmt/format.h>

#include <fstream>

namespace dictcomm::detail {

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

}  // namespace dictcomm::detail
