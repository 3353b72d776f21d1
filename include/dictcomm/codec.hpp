#pragma once
#include <cstddef>
#include <span>

#include <dictcomm/bytes.hpp>
#include <dictcomm/export.hpp>
#include <dictcomm/value.hpp>

namespace dictcomm {

/// One checksummed frame that holds the whole dict. Throws `limit_exceeded` past 128 levels of nesting.
DICTCOMM_API Bytes encode(const Dict& dict);

/// The dict in a frame, with host tensors that do not refer to `frame`. Throws `corrupt_data`.
DICTCOMM_API Dict decode(std::span<const std::byte> frame);

}  // namespace dictcomm
