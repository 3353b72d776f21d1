#pragma once
#include "runtime/device/devices.hpp"
#include "tools/doctor/report.hpp"

namespace dictcomm::detail::doctor {

/// All ranks call this together, and get the same facts. If it throws, the report keeps those found so far.
void examine(Group& group, Devices& devices, Report& report);

}  // namespace dictcomm::detail::doctor
