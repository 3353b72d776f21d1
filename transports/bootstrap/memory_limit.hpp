#pragma once
#include <cstdint>
#include <string>

namespace dictcomm::detail {

/// The bytes that this process may use: the least of the host's memory and the limits of its cgroup (version 1 or 2)
/// and that cgroup's ancestors. `root` goes in front of /proc and /sys.
std::uint64_t memory_limit(const std::string& root = "");

}  // namespace dictcomm::detail
