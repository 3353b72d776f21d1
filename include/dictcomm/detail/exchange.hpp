// Shared by the headers that exchange tensors with other libraries.
#pragma once

#include <string>

#include <dictcomm/error.hpp>

namespace dictcomm::detail {

[[noreturn]] inline void refuse_exchange(const std::string& why) { throw Error(Errc::invalid_argument, why); }

}  // namespace dictcomm::detail
