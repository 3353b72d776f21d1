#pragma once
#include <functional>
#include <optional>

#include <dictcomm/config.hpp>

#include "runtime/core/call.hpp"

namespace dictcomm::detail {

/// Forms a world of the ranks that gave this colour, and hands it to `start`, which makes its first exchange. It has
/// links of its own, so that the groups neither wait for each other nor fail together. `device` is the bound one.
void split(Call& call, int color, const Timeout& timeout, std::optional<int> device,
           const std::function<void(World)>& start);

}  // namespace dictcomm::detail
