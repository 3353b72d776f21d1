// A Communicator among Python's threads, signals and exit.
#pragma once
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <dictcomm/communicator.hpp>

#include "python/native/objects.hpp"

namespace dictcomm::python {

/// For Config::interrupted. On the main thread it runs Python's signal handlers, and tells whether one has raised.
bool run_signal_handlers();
/// Keeps the exception that is being handled, so that without_gil() throws it in place of the library's error.
void keep_interruption();
void rethrow_interruption();

template <class Work>
void without_gil(Work work) {
  try {
    const nb::gil_scoped_release released;
    work();
  } catch (const Error&) {
    rethrow_interruption();
    throw;
  }
  rethrow_interruption();
}

/// The line of Python that has made a call, outside this package.
class Caller {
 public:
  Caller();
  /// Lasts as long as this does.
  CallSite site() const { return site_; }

 private:
  nb::object code_;
  CallSite site_{"python", 0};
};

/// Marks an object as in use while the GIL is released. Throws `invalid_argument` if it already is.
class Turn {
 public:
  explicit Turn(bool& is_busy);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { is_busy_ = false; }

 private:
  bool& is_busy_;
};

/// What Python knows as a Communicator. Everything here is called with the GIL.
class Session {
 public:
  explicit Session(Communicator communicator);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Runs `call(communicator)` without the GIL.
  template <class Call>
  void run(Call call) {
    const Turn turn(is_busy_);
    Communicator& open = communicator();
    without_gil([&] { call(open); });
  }

  Session* recover(const RecoverOptions& options);
  /// The last that has been recovered from this one, if that is still there. It may be this one.
  Session* latest() const { return *latest_; }

  /// Does nothing once closed, or in a forked child. Any thread may call it, also during a call.
  void abort(std::string_view reason);
  /// Finishes the async calls, and leaves the group.
  void close();
  bool is_closed() const { return !communicator_; }
  /// For the interpreter's exit, after which no thread could take the GIL. `reason` is an uncaught exception, or empty.
  static void close_all(std::string_view reason);

  const int rank, size, local_rank, original_rank;
  const std::vector<int> lost;

 private:
  Communicator& communicator();

  std::optional<Communicator> communicator_;
  std::shared_ptr<Session*> latest_ = std::make_shared<Session*>(this);
  const int process_;
  bool is_busy_ = false;
};

/// For where nothing can be raised: has Ctrl-C raised again later, and prints any other error.
void postpone(nb::python_error& error);

}  // namespace dictcomm::python
