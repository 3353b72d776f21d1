// What each rank tells all others about itself once they have met, and its encoding. Nothing here does I/O.
#pragma once
#include <string>
#include <vector>

#include <dictcomm/bytes.hpp>
#include <dictcomm/detail/byte_stream.hpp>

#include "base/limits.hpp"
#include "base/settings.hpp"

namespace dictcomm::detail {

struct Card {
  SharedSettings settings{};
  std::string host{};     ///< see host_identity()
  std::string process{};  ///< such as "node-b, pid 4711"
  std::string network{};  ///< see network_identity()
  std::vector<std::string> addresses{};
  Cores cores{};
};

Bytes write_card(const Card& card);
/// Allocates only in proportion to the bytes given. Throws `corrupt_data`.
Card read_card(ByteView bytes);

}  // namespace dictcomm::detail
