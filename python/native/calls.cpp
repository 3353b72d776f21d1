#include "python/native/calls.hpp"

#include <dictcomm/detail/loading.hpp>

#include "python/native/allocator.hpp"
#include "python/native/kept_dicts.hpp"

namespace dictcomm::python {
namespace {

using detail::Loader;
using detail::Loading;

/// A call's input. What cannot be packed becomes this rank's refusal, which all ranks then raise.
struct Input : Packed {
  template <class Options>
  Input(nb::handle value, const Conversion& conversion, Options& options) {
    if (!options.refusal.empty()) return;
    try {
      if ((conversion.purpose == Purpose::in_place || conversion.purpose == Purpose::model) &&
          !PyDict_Check(value.ptr()) && !PyList_Check(value.ptr()) && !is_borrowed(value))
        throw Unfit{"cannot be changed in place; pass a dict, a list, an array or a tensor"};
      if (conversion.purpose == Purpose::reduce) dict = take_dict(layout.emplace(layout_of(value)));
      pack(value, conversion, *this);
      if constexpr (requires { options.stream; }) {
        options.stream = or_unfit([this] { return loan.stream(); });
        options.allocator = torch_allocator(options.stream);
      }
    } catch (const Unfit& unfit) {
      options.refusal = unfit.text("value");
      dict = {};
    }
  }
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  ~Input() {
    if (layout) keep_dict(*layout, std::move(dict), bytes);
  }

  const Caller caller;
  std::optional<std::uint64_t> layout;  // of a reduction's input
};

nb::object unpack_reduced(const Reduced& reduced, const Input& input) {
  static PyObject* type = nullptr;
  static PyObject* const slot = PyUnicode_InternFromString("_contributions");
  if (type == nullptr) type = from_package("dictcomm._types", "Reduced").ptr();
  const nb::object into = take(PyDict_Type.tp_new(reinterpret_cast<PyTypeObject*>(type), nb::tuple().ptr(), nullptr));
  nb::setattr(into, slot, nb::cast(static_cast<const Contributions&>(reduced), nb::rv_policy::copy));
  nb::object result = or_error("the result", [&] { return unpack(reduced.values, Conversion{Purpose::reduce}, into); });
  if (input.needs_user_code) or_error("value", [&] { check_classes(input.dict, reduced.values); });
  return result;
}

nb::object unpack_sent(const Dict& dict, int sender, bool allow_pickle) {
  try {
    return unpack(dict, Conversion{Purpose::send, allow_pickle});
  } catch (const Unfit& unfit) {
    throw Error(Errc::invalid_argument, unfit.text("rank " + std::to_string(sender) + "'s value"));
  }
}

nb::object unpack_all(const std::vector<Dict>& dicts, bool allow_pickle) {
  nb::list all;
  for (int rank = 0; rank < std::ssize(dicts); ++rank) all.append(unpack_sent(dicts[rank], rank, allow_pickle));
  return all;
}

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
nb::object call_and_unpack(Session& session, const char* name, const Input& input, Call call, Convert convert) {
  nb::object unpacked;
  const auto load = [&](const Result& result) {
    const nb::gil_scoped_acquire gil;
    try {
      unpacked = convert(result);
    } catch (const nb::python_error&) {
      keep_interruption();
      const std::string why = "interrupted while it unpacked a result";
      session.abort(why);
      throw Error(Errc::peer_aborted, why, {session.rank});
    }
  };
  Result result;
  session.run([&](Communicator& comm) { result = call(comm, {input.needs_user_code, std::cref(load)}); });
  return unpacked ? unpacked : unpack_alone(session, name, [&] { return convert(result); });
}

/// all_gather, gather or broadcast.
template <class Convert>
nb::object gather_as(Loading::Gather kind, const char* name, Session& session, nb::handle value, int root,
                     GatherOptions& options, bool allow_pickle, Convert convert) {
  const Input input(value, Conversion{Purpose::send, allow_pickle}, options);
  const auto call = [&](Communicator& comm, const Loader<std::vector<Dict>>& loader) {
    return Loading::gather(comm, kind, input.dict, root, options, input.caller.site(), loader);
  };
  return call_and_unpack<std::vector<Dict>>(session, name, input, call, convert);
}

void refresh_input(nb::handle value, const Input& input) {
  or_error("the result", [&] { refresh(value, input.dict); });
}

/// `submit(communicator, input)` gives a Future<T>, and `finish(result, input)` what get() returns.
template <class T, class Submit, class Finish>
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

}  // namespace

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

nb::object all_reduce(Session& session, nb::handle value, ReduceOptions options) {
  const Input input(value, Conversion{Purpose::reduce}, options);
  const auto call = [&](Communicator& comm, const Loader<Reduced>& loader) {
    return Loading::all_reduce(comm, input.dict, options, input.caller.site(), loader);
  };
  return call_and_unpack<Reduced>(session, "all_reduce", input, call,
                                  [&input](const Reduced& reduced) { return unpack_reduced(reduced, input); });
}

Contributions all_reduce_in_place(Session& session, nb::handle value, ReduceOptions options) {
  Input input(value, Conversion{Purpose::in_place}, options);
  Contributions result;
  session.run([&](Communicator& comm) { result = comm.all_reduce_in_place(input.dict, options, input.caller.site()); });
  refresh_input(value, input);
  return result;
}

nb::object all_gather(Session& session, nb::handle value, GatherOptions options, bool allow_pickle) {
  return gather_as(Loading::Gather::all_gather, "all_gather", session, value, 0, options, allow_pickle,
                   [=](const std::vector<Dict>& dicts) { return unpack_all(dicts, allow_pickle); });
}

nb::object gather(Session& session, nb::handle value, int root, GatherOptions options, bool allow_pickle) {
  return gather_as(Loading::Gather::gather, "gather", session, value, root, options, allow_pickle,
                   [=](const std::vector<Dict>& dicts) { return unpack_all(dicts, allow_pickle); });
}

nb::object broadcast(Session& session, nb::handle value, int root, GatherOptions options, bool allow_pickle) {
  return gather_as(Loading::Gather::broadcast, "broadcast", session, session.rank == root ? value : Py_None, root,
                   options, allow_pickle,
                   [=](const std::vector<Dict>& dicts) { return unpack_sent(dicts.front(), root, allow_pickle); });
}

void broadcast_in_place(Session& session, nb::handle value, int root, GatherOptions options) {
  const bool is_root = session.rank == root;
  Input input(value, Conversion{is_root ? Purpose::model : Purpose::in_place}, options);
  session.run([&](Communicator& comm) { comm.broadcast_in_place(input.dict, root, options, input.caller.site()); });
  if (!is_root) refresh_input(value, input);
}

Schema agree(Session& session, nb::handle value, CallOptions options) {
  const Input input(value, Conversion{Purpose::outline}, options);
  Schema schema;
  session.run([&](Communicator& comm) { schema = comm.agree(input.dict, options, input.caller.site()); });
  return schema;
}

Pending* all_reduce_async(Session& session, nb::handle value, ReduceOptions options) {
  return start<Reduced>(
      session, std::make_unique<Input>(value, Conversion{Purpose::reduce}, options),
      [&](Communicator& comm, Input& input) { return comm.all_reduce_async(input.dict, options, input.caller.site()); },
      [&session](const Reduced& reduced, const Input& input) {
        return unpack_alone(session, "all_reduce", [&] { return unpack_reduced(reduced, input); });
      });
}

Pending* all_reduce_in_place_async(Session& session, nb::handle value, ReduceOptions options) {
  return start<Contributions>(
      session, std::make_unique<Input>(value, Conversion{Purpose::in_place}, options),
      [&](Communicator& comm, Input& input) {
        return comm.all_reduce_in_place_async(input.dict, options, input.caller.site());
      },
      [held = nb::borrow(value)](const Contributions& contributions, const Input& input) {
        refresh_input(held, input);
        return nb::cast(Contributions(contributions));
      });
}

Pending* all_gather_async(Session& session, nb::handle value, GatherOptions options, bool allow_pickle) {
  return start<std::vector<Dict>>(
      session, std::make_unique<Input>(value, Conversion{Purpose::send, allow_pickle}, options),
      [&](Communicator& comm, Input& input) {
        return comm.all_gather_async(std::move(input.dict), options, input.caller.site());
      },
      [&session, allow_pickle](const std::vector<Dict>& dicts, const Input& /*input*/) {
        return unpack_alone(session, "all_gather", [&] { return unpack_all(dicts, allow_pickle); });
      });
}

}  // namespace dictcomm::python
