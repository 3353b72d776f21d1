#include "python/native/running.hpp"

namespace dictcomm::python {

Pending::~Pending() {
  const nb::error_scope unwinding;
  try {
    wait();
  } catch (nb::python_error& error) {
    postpone(error);
  }
}

void Pending::wait() {
  for (bool is_ready = ready(); !is_ready;) {  // the call has a deadline
    without_gil([&] { is_ready = wait_for_(std::chrono::milliseconds(50)); });
    if (PyErr_CheckSignals() == 0) continue;
    nb::python_error interruption;
    nb::cast<Session&>(session_).abort("interrupted");
    without_gil([this] { wait_for_(std::chrono::milliseconds::max()); });
    throw std::move(interruption);
  }
}

nb::object Pending::get() {
  const Turn turn(is_busy_);
  if (!take_result_) throw Error(Errc::invalid_argument, "this future's result has been taken");
  wait();
  wait_for_ = nullptr;
  return std::exchange(take_result_, nullptr)();
}

void abort_for_interruption(Session& session) {
  keep_interruption();
  const std::string why = "interrupted while it unpacked a result";
  session.abort(why);
  throw Error(Errc::peer_aborted, why, {session.rank});
}

}  // namespace dictcomm::python
