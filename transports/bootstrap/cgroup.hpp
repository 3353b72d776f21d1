#pragma once
#include <string>
#include <string_view>
#include <vector>

namespace dictcomm::detail {

struct Cgroup {
  std::string folder;  ///< with a slash at its end
  bool is_version_2;
};

/// This process's cgroups for a controller such as "cpu", and their ancestors. A container often has only the tail of
/// a path mounted, so a folder may not exist. `root` goes in front of /proc and /sys.
std::vector<Cgroup> enclosing_cgroups(std::string_view controller, const std::string& root);

}  // namespace dictcomm::detail
