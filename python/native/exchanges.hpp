// The calls that move whole values. Each packs its input, runs the library's call without the GIL, and unpacks the
// result.
#pragma once
#include "python/native/options.hpp"
#include "python/native/running.hpp"

namespace dictcomm::python {

nb::object all_gather(Session& session, Sending how, nb::handle value);
/// The caller owns what it returns.
Pending* all_gather_async(Session& session, Sending how, nb::handle value);
nb::object gather(Session& session, Sending how, nb::handle value, nb::handle root);
void gather_each(Session& session, Sending how, nb::handle value, nb::handle root, nb::handle take);
nb::object broadcast(Session& session, Sending how, nb::handle value, nb::handle root);
nb::object scatter(Session& session, Sending how, nb::handle parts, nb::handle root);
nb::object all_to_all(Session& session, Sending how, nb::handle parts);
void send(Session& session, Sending how, nb::handle value, nb::handle to);
nb::object recv(Session& session, Sending how, nb::handle source);

}  // namespace dictcomm::python
