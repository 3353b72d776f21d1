#pragma once
#include "tools/doctor/report.hpp"

namespace dictcomm::detail::doctor {

std::string as_text(const Report& report, const std::vector<Advice>& advice);
/// Valid UTF-8 whatever the report holds: bytes that are not become U+FFFD.
std::string as_json(const Report& report, const std::vector<Advice>& advice);

}  // namespace dictcomm::detail::doctor
