#pragma once
#include <functional>

#include "runtime/collectives/exchange.hpp"

namespace dictcomm::detail {

/// all_gather_object. `load` is given each rank's bytes, in rank order.
void gather_objects(Call& call, Exchange& exchange, ObjectType type, const std::function<void(ByteWriter&)>& save,
                    const std::function<void(int, ByteView)>& load);

}  // namespace dictcomm::detail
