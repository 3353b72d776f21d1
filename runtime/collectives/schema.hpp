#pragma once
#include <dictcomm/results.hpp>

#include "runtime/core/call.hpp"

namespace dictcomm::detail {

/// Communicator::agree.
Schema agree(Call& call, const Dict& dict);

}  // namespace dictcomm::detail
