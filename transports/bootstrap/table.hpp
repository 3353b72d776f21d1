// All ranks' parts of an all-gather at start-up, packed. Neighbouring ranks' parts are much alike: the same host, the
// same settings, addresses that differ in a port. So a row holds only where it differs from the one before.
#pragma once
#include <span>
#include <vector>

#include <dictcomm/bytes.hpp>
#include <dictcomm/detail/byte_stream.hpp>

namespace dictcomm::detail::rendezvous {

/// Beyond this, a row repeats nothing of the one before.
inline constexpr std::size_t kMostRepeatedBytes = 4096;

Bytes pack_table(std::span<const Bytes> rows);
/// Allocates at most the bytes given, and kMostRepeatedBytes for each row. Throws `corrupt_data`.
std::vector<Bytes> unpack_table(ByteView bytes, std::size_t rows);

}  // namespace dictcomm::detail::rendezvous
