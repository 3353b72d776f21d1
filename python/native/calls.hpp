// The calls that match values by key. Each packs its input, runs the library's call without the GIL, and unpacks the
// result.
#pragma once
#include "python/native/running.hpp"

namespace dictcomm::python {

nb::object all_reduce(Session& session, nb::handle value, ReduceOptions options);
Contributions all_reduce_in_place(Session& session, nb::handle value, ReduceOptions options);
void broadcast_in_place(Session& session, nb::handle value, int root, GatherOptions options);
Schema agree(Session& session, nb::handle value, CallOptions options);

// The caller owns what these return.
Pending* all_reduce_async(Session& session, nb::handle value, ReduceOptions options);
Pending* all_reduce_in_place_async(Session& session, nb::handle value, ReduceOptions options);

}  // namespace dictcomm::python
