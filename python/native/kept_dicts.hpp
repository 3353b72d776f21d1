// A trainer reduces dicts of a few layouts again and again. The Dicts that they were packed into are kept, so that the
// next call only writes its values over the leaves. Everything here needs the GIL.
#pragma once
#include <cstddef>
#include <cstdint>

#include <dictcomm/value.hpp>

#include "python/native/objects.hpp"

namespace dictcomm::python {

/// A hash of an object's top-level keys. It only chooses the dict: packing compares every key.
std::uint64_t layout_of(nb::handle object);

/// The dict that was last kept for this layout, or an empty one. Its tensors view memory that may be gone.
Dict take_dict(std::uint64_t layout);
/// `bytes` is about what the dict takes. A large one is dropped, and so is the one that has been idle longest.
void keep_dict(std::uint64_t layout, Dict dict, std::size_t bytes) noexcept;

/// One buffer for streams is kept too, as fresh pages cost more than writing a stream does.
detail::ByteWriter take_buffer();
void keep_buffer(detail::ByteWriter buffer) noexcept;

void drop_kept_memory();

}  // namespace dictcomm::python
