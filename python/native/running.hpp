// Makes a call, blocking or async, and turns its result into objects.
#pragma once
#include <functional>
#include <memory>

#include <dictcomm/detail/loading.hpp>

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

/// For the handler of an exception such as KeyboardInterrupt, within a call: ends the communicator, and has the call
/// raise that.
[[noreturn]] void abort_for_interruption(Session& session);

/// Runs `convert()` after a call has ended, so that its failure is this rank's alone.
template <class Convert>
nb::object unpack_alone(const Session& session, const char* call, Convert convert) {
  try {
    return convert();
  } catch (const Error& error) {
    if (error.code() != Errc::invalid_argument) throw;
    throw Error(error.code(), call + (": " + std::string(error.what())), {session.rank});
  }
}

/// Makes a blocking call, `call(communicator, loader)`, and gives `convert(result)`. If some rank's input needs the
/// user's code to be unpacked, that happens inside the call, and a failure is an error on all ranks.
template <class Result, class Call, class Convert>
nb::object call_and_unpack(Session& session, const char* name, bool needs_user_code, Call call, Convert convert) {
  nb::object unpacked;
  const auto load = [&](const Result& result) {
    const nb::gil_scoped_acquire gil;
    try {
      unpacked = convert(result);
    } catch (const nb::python_error&) {
      abort_for_interruption(session);
    }
  };
  Result result;
  session.run([&](Communicator& comm) { result = call(comm, {needs_user_code, std::cref(load)}); });
  return unpacked ? unpacked : unpack_alone(session, name, [&] { return convert(result); });
}

/// `submit(communicator, input)` gives a Future<T>, and `finish(result, input)` what get() returns.
template <class T, class Input, class Submit, class Finish>
Pending* start(Session& session, std::unique_ptr<Input> input, Submit submit, const Finish& finish) {
  struct Job {
    std::unique_ptr<Input> input;
    std::optional<Future<T>> future{};  // last, as it waits for the call that reads the input
  };
  const auto job = std::make_shared<Job>(Job{std::move(input)});
  session.run([&](Communicator& comm) { job->future = submit(comm, *job->input); });
  return new Pending(
      session, [job](std::chrono::milliseconds time) { return job->future->wait_for(time); },
      [job, finish] { return finish(job->future->get(), *job->input); });
}

}  // namespace dictcomm::python
