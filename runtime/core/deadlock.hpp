// Finds ranks that wait for each other. Nothing here does I/O.
//
// A send or a recv cannot end before its peer has begun the matching call, nor a collective before all ranks have. So
// waits that form a cycle are a deadlock, however old the news of each is.
#pragma once
#include <map>
#include <optional>

#include "transports/membership/messages.hpp"

namespace dictcomm::detail {

using Waits = std::map<int, control::Wait>;
/// The peer of a rank that is in a collective.
inline constexpr int kAllRanks = -1;

/// The error that names the calls of a cycle through `mine`, if there is one.
std::optional<Error> find_deadlock(const control::Wait& mine, const Waits& waits);

}  // namespace dictcomm::detail
