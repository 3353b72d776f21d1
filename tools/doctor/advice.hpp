#pragma once
#include "tools/doctor/report.hpp"

namespace dictcomm::detail::doctor {

/// The gravest first. It depends on the report alone.
std::vector<Advice> advise(const Report& report);

}  // namespace dictcomm::detail::doctor
