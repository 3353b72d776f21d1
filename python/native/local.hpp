// The functions that talk to no other rank.
#pragma once
#include "python/native/objects.hpp"

namespace dictcomm::python {

void bind_local_functions(nb::module_& module);

}  // namespace dictcomm::python
