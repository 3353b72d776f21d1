#pragma once
// The device memory that a reduction takes. It is all found before the first value is written, so that a rank that has
// none can fail the call on all ranks, and leave their inputs as they were.
#include <cstddef>

#include "runtime/collectives/reduce/reduce_scatter.hpp"
#include "runtime/collectives/reduce/result_builder.hpp"
#include "runtime/core/group.hpp"
#include "runtime/device/devices.hpp"

namespace dictcomm::detail {

/// Whether every rank has called Devices::ensure_spare, and can make do with that if the tensors are eager. All ranks
/// get the same answer.
bool spare_suffices(const Outcome& outcome, std::uint32_t ranks);

struct DeviceRoom {
  bool is_needed = false;  ///< whether any of this rank's result is on its device
  std::size_t results = 0;
  std::size_t scratch = 0;
};
DeviceRoom measure_room(const ResultBuilder::Request& request, const Group& group, ReduceScatter& steps,
                        Devices& devices);

}  // namespace dictcomm::detail
