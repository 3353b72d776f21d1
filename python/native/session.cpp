#include "python/native/session.hpp"

#include <unistd.h>

#include <set>
#include <thread>

namespace dictcomm::python {
namespace {

thread_local std::exception_ptr interruption;

std::set<Session*>& sessions() {
  static auto& all = *new std::set<Session*>;  // it must outlive the interpreter's objects
  return all;
}

/// Only the files from which a call is made.
bool is_of_this_package(std::string_view file) {
  return file.ends_with("/dictcomm/torch.py") || file.ends_with("/dictcomm/_drop_ins.py") ||
         file.ends_with("/dictcomm/_patch.py");
}

}  // namespace

bool run_signal_handlers() {
  if (gettid() != getpid()) return false;
  const nb::gil_scoped_acquire gil;
  if (!interruption && PyErr_CheckSignals() != 0) interruption = std::make_exception_ptr(nb::python_error());
  return static_cast<bool>(interruption);
}

void keep_interruption() { interruption = std::current_exception(); }

void rethrow_interruption() {
  if (interruption) std::rethrow_exception(std::exchange(interruption, nullptr));
}

void postpone(nb::python_error& error) {
  error.matches(PyExc_KeyboardInterrupt) ? PyErr_SetInterrupt() : error.discard_as_unraisable("dictcomm");
}

Caller::Caller() {
  for (nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())); frame;) {
    auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* const code = PyFrame_GetCode(raw);
    code_ = nb::steal(reinterpret_cast<PyObject*>(code));
    Py_ssize_t length = 0;
    const char* const file = PyUnicode_AsUTF8AndSize(code->co_filename, &length);
    if (file == nullptr) {
      PyErr_Clear();
      return;
    }
    if (!is_of_this_package(std::string_view(file, length))) {
      site_ = {file, PyFrame_GetLineNumber(raw)};
      return;
    }
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
}

Turn::Turn(bool& is_busy) : is_busy_(is_busy) {
  if (!std::exchange(is_busy, true)) return;
  throw Error(
      Errc::invalid_argument,
      "another call is running on this object; use it from one thread at a time, and not from a signal handler, "
      "on_warning or gather_each's take");
}

Session::Session(Communicator communicator)
    : rank(communicator.rank()),
      size(communicator.size()),
      local_rank(communicator.local_rank()),
      original_rank(communicator.original_rank()),
      lost(communicator.lost()),
      communicator_(std::move(communicator)),
      process_(getpid()) {
  sessions().insert(this);
}

Session::~Session() {
  sessions().erase(this);
  if (*latest_ == this) *latest_ = nullptr;
  if (!communicator_) return;
  // Futures keep their session alive, so no call is left to wait for.
  const nb::error_scope unwinding;
  const nb::gil_scoped_release released;
  communicator_.reset();
}

Communicator& Session::communicator() {
  if (!communicator_) throw Error(Errc::invalid_argument, "this communicator is closed");
  return *communicator_;
}

Session* Session::recover(const RecoverOptions& options) {
  const Caller caller;
  std::optional<Communicator> survivors;
  run([&](Communicator& open) { survivors = open.recover(options, caller.site()); });
  auto* const next = new Session(std::move(*survivors));
  next->latest_ = latest_;
  return *latest_ = next;
}

void Session::abort(std::string_view reason) {
  if (communicator_ && process_ == getpid()) communicator_->abort(reason);
}

void Session::close() {
  if (!communicator_ || process_ != getpid()) return;
  run([](Communicator& open) { open.stats(); });  // unlike the destructor, this wait can be interrupted
  std::optional<Communicator> closing = std::exchange(communicator_, std::nullopt);
  without_gil([&closing] { closing.reset(); });
}

void Session::close_all(std::string_view reason) {
  std::vector<nb::object> alive;
  for (Session* session : sessions()) {
    if (!reason.empty() || session->is_busy_) session->abort(reason.empty() ? "the program has ended" : reason);
    if (nb::object object = nb::find(session)) alive.push_back(std::move(object));
  }
  for (const nb::object& object : alive) {
    auto& session = nb::cast<Session&>(object);
    // A daemon thread's call, which has just been aborted.
    for (int turn = 0; turn < 200 && session.is_busy_ && session.process_ == getpid(); ++turn)
      without_gil([] { std::this_thread::sleep_for(std::chrono::milliseconds(10)); });
    if (!session.is_busy_) session.close();
  }
}

}  // namespace dictcomm::python
