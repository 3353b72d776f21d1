// The collective calls: each packs its input, runs the library's call without the GIL, and unpacks the result.
#pragma once
#include <functional>
#include <memory>

#include "python/native/session.hpp"
#include "python/native/values.hpp"

namespace dictcomm::python {

/// What Python knows as a Future. It holds the call's input and its communicator until the call has ended.
class Pending {
 public:
  using WaitFor = std::function<bool(std::chrono::milliseconds)>;

  Pending(Session& session, WaitFor wait_for, std::function<nb::object()> take_result)
      : session_(nb::find(session)), wait_for_(std::move(wait_for)), take_result_(std::move(take_result)) {}
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending();

  bool ready() const { return !wait_for_ || wait_for_({}); }
  nb::object get();

 private:
  void wait();

  nb::object session_;
  WaitFor wait_for_;
  std::function<nb::object()> take_result_;
  bool is_busy_ = false;
};

nb::object all_reduce(Session& session, nb::handle value, ReduceOptions options);
Contributions all_reduce_in_place(Session& session, nb::handle value, ReduceOptions options);
nb::object all_gather(Session& session, nb::handle value, GatherOptions options, bool allow_pickle);
nb::object gather(Session& session, nb::handle value, int root, GatherOptions options, bool allow_pickle);
nb::object broadcast(Session& session, nb::handle value, int root, GatherOptions options, bool allow_pickle);
void broadcast_in_place(Session& session, nb::handle value, int root, GatherOptions options);
Schema agree(Session& session, nb::handle value, CallOptions options);

// The caller owns what these return.
Pending* all_reduce_async(Session& session, nb::handle value, ReduceOptions options);
Pending* all_reduce_in_place_async(Session& session, nb::handle value, ReduceOptions options);
Pending* all_gather_async(Session& session, nb::handle value, GatherOptions options, bool allow_pickle);

}  // namespace dictcomm::python
