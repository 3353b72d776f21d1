#include "python/native/calls.hpp"

#include <algorithm>

#include "python/native/allocator.hpp"

namespace dictcomm::python {
namespace {

/// A call's input. What cannot be packed becomes this rank's refusal, which all ranks then raise.
struct Input : Packed {
  template <class Options>
  Input(nb::handle value, const Conversion& conversion, Options& options) {
    if (!options.refusal.empty()) return;
    try {
      if ((conversion.purpose == Purpose::overwrite || conversion.purpose == Purpose::model) &&
          !PyDict_Check(value.ptr()) && !PyList_Check(value.ptr()) && !is_borrowed(value))
        throw Unfit{"cannot be changed in place; pass a dict, a list, an array or a tensor"};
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

  const Caller caller;
};

/// Unpacks the result of one call. A failure is `invalid_argument` on this rank, and after confirm() on all.
class Receipt {
 public:
  Receipt(Session& session, const char* call) : session_(session), call_(call) {}

  nb::object of(const Reduced& reduced, const Dict& mine) {
    static PyObject* type = nullptr;
    static PyObject* const slot = PyUnicode_InternFromString("_contributions");
    if (type == nullptr) type = from_package("dictcomm._types", "Reduced").ptr();
    const nb::object into = take(PyDict_Type.tp_new(reinterpret_cast<PyTypeObject*>(type), nb::tuple().ptr(), nullptr));
    nb::setattr(into, slot, nb::cast(static_cast<const Contributions&>(reduced), nb::rv_policy::copy));
    nb::object result = of(reduced.values, Conversion{Purpose::reduce}, -1, into);
    try {
      if (ran_user_code_) check_classes(mine, reduced.values);
    } catch (const Unfit& unfit) {
      fault_ = unfit.text("value");
    }
    return result;
  }

  nb::object of(const std::vector<Dict>& dicts, bool allow_pickle) {
    nb::list all;
    for (int rank = 0; rank < std::ssize(dicts); ++rank)
      all.append(of(dicts[rank], Conversion{Purpose::send, allow_pickle}, rank));
    return all;
  }

  nb::object of(const Dict& dict, const Conversion& conversion, int sender, nb::object into = {}) {
    ran_user_code_ = ran_user_code_ || needs_user_code(dict);
    try {
      if (fault_.empty()) return unpack(dict, conversion, std::move(into));
    } catch (const Unfit& unfit) {
      fault_ = unfit.text(sender < 0 ? "the result" : "rank " + std::to_string(sender) + "'s value");
    } catch (const nb::python_error&) {
      session_.abort("interrupted while it unpacked a result");  // the others may be about to confirm
      throw;
    }
    return nb::none();
  }

  /// Users' code can fail on some ranks only, so then the ranks compare notes. All have seen the same values, and so
  /// know whether to; a caller for whom that does not hold passes `always`.
  template <class Options>
  void confirm(const Options& options, const Caller& caller, bool always = false) const {
    if (!ran_user_code_ && !always) return check();
    const CallOptions barrier{options.label + "/receipt", options.timeout, fault_};
    try {
      session_.run([&](Communicator& comm) { comm.barrier(barrier, caller.site()); });
    } catch (const Error& error) {
      if (error.code() == Errc::call_mismatch) {  // from here on, each call would meet the others' next one
        session_.abort(
            "a blocking call met an async one on registered or pickled values; make the same kind on all ranks");
        session_.run([&](Communicator& comm) { comm.barrier(); });  // throws that
      }
      constexpr std::string_view kBarrier = "barrier";
      std::string message = error.what();
      if (message.starts_with(kBarrier)) message.replace(0, kBarrier.size(), call_);
      throw Error(error.code(), message, error.ranks());
    }
  }

  void check() const {
    if (!fault_.empty()) throw Error(Errc::invalid_argument, call_ + (": " + fault_), {session_.rank});
  }

 private:
  Session& session_;
  const char* call_;
  std::string fault_;
  bool ran_user_code_ = false;
};

void refresh_input(nb::handle value, const Input& input) {
  try {
    refresh(value, input.dict);
  } catch (const Unfit& unfit) {
    throw Error(Errc::invalid_argument, unfit.text("the result"));
  }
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
  Reduced reduced;
  session.run([&](Communicator& comm) { reduced = comm.all_reduce(input.dict, options, input.caller.site()); });
  Receipt receipt(session, "all_reduce");
  nb::object result = receipt.of(reduced, input.dict);
  receipt.confirm(options, input.caller);
  return result;
}

Contributions all_reduce_in_place(Session& session, nb::handle value, ReduceOptions options) {
  Input input(value, Conversion{Purpose::overwrite}, options);
  Contributions result;
  session.run([&](Communicator& comm) { result = comm.all_reduce_in_place(input.dict, options, input.caller.site()); });
  refresh_input(value, input);
  return result;
}

nb::object all_gather(Session& session, nb::handle value, GatherOptions options, bool allow_pickle) {
  const Input input(value, Conversion{Purpose::send, allow_pickle}, options);
  std::vector<Dict> dicts;
  session.run([&](Communicator& comm) { dicts = comm.all_gather(input.dict, options, input.caller.site()); });
  Receipt receipt(session, "all_gather");
  nb::object result = receipt.of(dicts, allow_pickle);
  receipt.confirm(options, input.caller);
  return result;
}

nb::object gather(Session& session, nb::handle value, int root, GatherOptions options, bool allow_pickle) {
  const Input input(value, Conversion{Purpose::send, allow_pickle}, options);
  std::vector<Dict> dicts;
  session.run([&](Communicator& comm) { dicts = comm.gather(input.dict, root, options, input.caller.site()); });
  Receipt receipt(session, "gather");
  nb::object result = receipt.of(dicts, allow_pickle);
  receipt.confirm(options, input.caller, true);
  return result;
}

nb::object broadcast(Session& session, nb::handle value, int root, GatherOptions options, bool allow_pickle) {
  const Conversion conversion = Conversion{Purpose::send, allow_pickle};
  const Input input(session.rank == root ? value : Py_None, conversion, options);
  Dict dict;
  session.run([&](Communicator& comm) { dict = comm.broadcast(input.dict, root, options, input.caller.site()); });
  Receipt receipt(session, "broadcast");
  nb::object result = receipt.of(dict, conversion, root);
  receipt.confirm(options, input.caller);
  return result;
}

void broadcast_in_place(Session& session, nb::handle value, int root, GatherOptions options) {
  const bool is_root = session.rank == root;
  Input input(value, Conversion{is_root ? Purpose::model : Purpose::overwrite}, options);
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
        Receipt receipt(session, "all_reduce");
        nb::object result = receipt.of(reduced, input.dict);
        receipt.check();
        return result;
      });
}

Pending* all_reduce_in_place_async(Session& session, nb::handle value, ReduceOptions options) {
  return start<Contributions>(
      session, std::make_unique<Input>(value, Conversion{Purpose::overwrite}, options),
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
        Receipt receipt(session, "all_gather");
        nb::object result = receipt.of(dicts, allow_pickle);
        receipt.check();
        return result;
      });
}

}  // namespace dictcomm::python
