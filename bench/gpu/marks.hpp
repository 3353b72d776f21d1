#pragma once
// What the device paths themselves cost, measured from rank 0 to rank 1 beneath the collectives.
// All ranks call these together. They print their findings, and give the number of wrong values.
#include <cstdint>

#include "bench/gpu/rig.hpp"

namespace dictcomm::bench {

/// Call it before any other use of a device path, or the probe is not timed as a program first meets it.
std::int64_t measure_probe_and_checksums(Rig& rig);
std::int64_t measure_staging(Rig& rig);

}  // namespace dictcomm::bench
