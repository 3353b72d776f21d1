#pragma once
// What the library needs of a packed dict beyond what a binding does.
#include <dictcomm/detail/packed.hpp>

namespace dictcomm::detail::packed {

/// The depth of the dict that holds the stream and the tensors.
inline constexpr std::uint64_t kCarrierDepth = 3;

const Value& stream_of(const Dict& dict);
Header header_of(const Dict& dict);

struct Limits {
  std::uint64_t max_depth;
  std::uint64_t max_entries;
  std::uint64_t max_bytes;
};

/// The tree of Values that a packed dict stands for, in which each alias is a copy. Throws `limit_exceeded`,
/// `invalid_argument` for a cycle, and `corrupt_data`.
Dict expand(const Dict& dict, const Limits& limits);

}  // namespace dictcomm::detail::packed
