#pragma once
// The device memory that a reduction takes. It is all found before the first value is written, so that a rank that has
// none can fail the call on all ranks, and leave their inputs as they were.
#include <cstddef>

#include "runtime/collectives/reduce/result_builder.hpp"

namespace dictcomm::detail {

/// Whether every rank has called Devices::ensure_spare, and can make do with that. All ranks get the same answer.
bool spare_suffices(const Tally& tally, int ranks, bool in_place);

struct DeviceRoom {
  bool is_needed = false;  ///< whether any of this rank's result is on its device
  std::size_t results = 0;
  std::size_t scratch = 0;
};
DeviceRoom measure_room(const ResultBuilder::Request& request, const Group& group, Devices& devices);

}  // namespace dictcomm::detail
