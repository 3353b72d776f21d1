#pragma once
#include "runtime/device/devices.hpp"
#include "runtime/doctor/report.hpp"

namespace dictcomm::detail::doctor {

/// All ranks call this together, and get the same facts. If it throws, the report keeps those found so far.
void examine(Exchange& exchange, Devices& devices, Report& report);

}  // namespace dictcomm::detail::doctor
