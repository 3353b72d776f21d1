#pragma once
#include <dictcomm/config.hpp>

#include "runtime/core/group_parts.hpp"

namespace dictcomm::detail {

/// Meets the other ranks, and starts UCX and the failure detector between them. Throws `bootstrap`.
GroupParts connect_world(const Config& config);

}  // namespace dictcomm::detail
