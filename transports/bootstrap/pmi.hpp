// The two things asked of MPICH's launcher, in version 1 of PMI's wire protocol. All throw std::runtime_error.
#pragma once
#include <chrono>
#include <optional>
#include <string>
#include <string_view>

namespace dictcomm::detail::pmi {

/// Whether the launcher has given this process a descriptor or a port to ask at.
bool is_offered();

/// The job's size, which `mpiexec -pmi-port` puts into no variable. A process asks only once.
int world_size();

/// Returns rank 0's `text`, which is words between single spaces, or as many of them as fit into a PMI message. Rank 0
/// calls it once, and does not wait. Throws `bootstrap` if interrupted.
std::string broadcast(int rank, std::string text, std::chrono::steady_clock::time_point deadline);

/// The value of `key` in a reply such as "cmd=my_kvsname kvsname=kvs_7".
std::optional<std::string_view> field(std::string_view reply, std::string_view key);

}  // namespace dictcomm::detail::pmi
