#pragma once
#include <functional>
#include <vector>

#include "runtime/core/call.hpp"

namespace dictcomm::detail {

/// Makes a Group from a Group: gives `start` the parts for the ranks that passed this colour, and `start` builds the
/// Group. It shares the parent's UCX worker, but numbers its calls and fails on its own.
void split(Call& call, int color, const Timeout& timeout, const std::function<void(GroupParts)>& start);

}  // namespace dictcomm::detail
