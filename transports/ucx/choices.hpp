#pragma once
#include <optional>
#include <string>

namespace dictcomm::detail {

/// What the user has given UCX for a setting such as "TLS", by its variable or in any ucx.conf that UCX reads.
std::optional<std::string> users_choice(const std::string& name);
inline bool is_chosen(const std::string& name) { return users_choice(name).has_value(); }

/// Whether the UCX in this process, which may be newer than its headers were, is 1.`minor` or later.
bool is_ucx_at_least(unsigned minor);

}  // namespace dictcomm::detail
