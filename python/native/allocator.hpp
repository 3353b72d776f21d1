// Device memory for results, from torch's cache.
#pragma once
#include <dictcomm/device.hpp>

namespace dictcomm::python {

/// For a call that comes after `stream`, and runs without the GIL. It gives null unless the program has imported a
/// torch with CUDA, and in an async call, whose thread must not wait for the GIL.
DeviceAllocator torch_allocator(Stream stream);

}  // namespace dictcomm::python
