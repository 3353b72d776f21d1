#pragma once
#include <fmt/format.h>

#include <random>
#include <string>

namespace dictcomm::detail {

/// 128 bits that nobody can guess, in hexadecimal.
inline std::string random_token() {
  std::random_device device;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", device(), device(), device(), device());
}

}  // namespace dictcomm::detail
