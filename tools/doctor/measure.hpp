#pragma once
#include "runtime/device/devices.hpp"
#include "tools/doctor/report.hpp"

namespace dictcomm::detail::doctor {

/// The size of the messages that measure bandwidth. It shrinks as the pairs grow in number, to bound the time.
std::size_t message_bytes(int ranks);

/// Times each ordered pair while the others are quiet, and checks every byte. All ranks call this together, and get
/// the same table, indexed by from * size + to. With `devices` it moves device memory, between ranks that have some.
std::vector<std::optional<Measurement>> measure_pairs(Group& group, Devices* devices);

}  // namespace dictcomm::detail::doctor
