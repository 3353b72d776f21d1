// The names and signatures of dictcomm._native. _native.pyi repeats them with their types.
#include "python/native/calls.hpp"
#include "python/native/exchanges.hpp"
#include "python/native/local.hpp"
#include "python/native/options.hpp"

namespace dictcomm::python {
namespace {

using nb::literals::operator""_a;
using Any = nb::handle;

template <class Items, class Convert>
nb::list list_of(const Items& items, Convert convert) {
  nb::list list;
  for (const auto& item : items) list.append(convert(item));
  return list;
}

nb::list list_of(const std::vector<int>& ranks) { return list_of(ranks, std::identity()); }

void raise_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_error(error);
  }
}

nb::object stats_of(Session& session) {
  Stats stats;
  session.run([&stats](Communicator& comm) { stats = comm.stats(); });
  return nb::module_::import_("dictcomm._types")
      .attr("Stats")("calls"_a = stats.calls, "rounds"_a = stats.rounds, "messages_sent"_a = stats.messages_sent,
                     "bytes_sent"_a = stats.bytes_sent, "bytes_received"_a = stats.bytes_received,
                     "negotiations"_a = stats.negotiations, "paths"_a = list_of(stats.paths, str_of),
                     "device_paths"_a = list_of(stats.device_paths, str_of),
                     "waited"_a = std::chrono::duration<double>(stats.waited).count());
}

Session* connect(const nb::dict& keywords) {
  const Config config = config_of(keywords);
  std::optional<Communicator> comm;
  without_gil([&] { comm = Communicator::connect(config); });
  return new Session(std::move(*comm));
}

Session* split(Session& session, int color, const CallOptions& options) {
  const Caller caller;
  std::optional<Communicator> group;
  session.run([&](Communicator& comm) { group = comm.split(color, options, caller.site()); });
  return new Session(std::move(*group));
}

void bind_results(nb::module_& module) {
  nb::class_<Contributions>(module, "Contributions", "Who took part in each value of a reduction.")
      .def(
          "count", [](const Contributions& self, Any path) { return self.count(path_of(path)); }, "path"_a)
      .def(
          "weight", [](const Contributions& self, Any path) { return self.weight(path_of(path)); }, "path"_a)
      .def(
          "non_finite_ranks",
          [](const Contributions& self, Any path) { return list_of(self.non_finite_ranks(path_of(path))); }, "path"_a);
  const auto tuple_of = [](const Path& path) { return nb::tuple(list_of(path.keys(), object_of)); };
  nb::class_<Schema>(module, "Schema", "What the ranks hold between them.")
      .def("keys", [tuple_of](const Schema& self) { return list_of(self.keys(), tuple_of); })
      .def(
          "type", [](const Schema& self, Any path) { return str_of(self.type(path_of(path))); }, "path"_a)
      .def(
          "holders", [](const Schema& self, Any path) { return list_of(self.holders(path_of(path))); }, "path"_a);
  nb::class_<Pending>(module, "Future", "The result of an async call. Dropping it waits for the call.")
      .def("get", &Pending::get, "Waits, then returns or raises what the blocking call would have. It works once.")
      .def("ready", &Pending::ready, "Whether get() would return or raise at once.")
      .def_static("__class_getitem__",
                  [](Any item) { return take(Py_GenericAlias(nb::type<Pending>().ptr(), item.ptr())); });
}

/// Adds the keywords that every call has.
template <class Function, class... Arguments>
void def_call(nb::class_<Session>& type, const char* name, const char* doc, Function function,
              const Arguments&... arguments) {
  type.def(name, function, arguments..., "label"_a = nb::none(), "timeout"_a = nb::none(), "refusal"_a = nb::none(),
           doc);
}

template <class Result>
void def_reduce(nb::class_<Session>& type, const char* name, Result (*call)(Session&, Any, ReduceOptions),
                const char* doc) {
  const auto function = [call](Session& self, Any value, Any op, Any weight, Any missing, Any non_finite, Any rules,
                               Any stream_ordered, Any label, Any timeout, Any refusal) {
    return call(
        self, value,
        options_of({label, timeout, refusal}, ReduceKeywords{op, weight, missing, non_finite, rules, stream_ordered}));
  };
  def_call(type, name, doc, function, "value"_a.none(), nb::kw_only(), "op"_a.none() = "sum", "weight"_a.none() = 1.0,
           "missing"_a = nb::none(), "non_finite"_a.none() = "propagate", "rules"_a = nb::none(),
           "stream_ordered"_a.none() = false);
}

/// For a call that moves whole values. `arguments` name those of `call` after its Sending.
template <class Result, class... Given, class... Arguments>
void def_exchange(nb::class_<Session>& type, const char* name, Result (*call)(Session&, Sending, Given...),
                  const char* doc, const Arguments&... arguments) {
  const auto function = [call](Session& self, Given... given, Any place, Any allow_pickle, Any label, Any timeout,
                               Any refusal) {
    return call(self, options_of({label, timeout, refusal}, place, allow_pickle), given...);
  };
  def_call(type, name, doc, function, arguments..., nb::kw_only(), "place"_a.none() = "as_sent",
           "allow_pickle"_a.none() = false);
}

void bind_exchanges(nb::class_<Session>& type) {
  const auto value = "value"_a.none();
  const auto parts = "parts"_a.none();
  const auto root = "root"_a.none() = 0;
  def_exchange(type, "all_gather", all_gather, "Every rank's value, in rank order.", value);
  def_exchange(type, "all_gather_async", all_gather_async, "Starts an all_gather. Leave the tensors alone meanwhile.",
               value);
  def_exchange(type, "gather", gather, "Every rank's value on the root, and an empty list on the others.", value, root);
  def_exchange(type, "gather_each", gather_each, "On the root, calls take(rank, value) for one rank after another.",
               value, root, "take"_a = nb::none());
  def_exchange(type, "broadcast", broadcast, "A copy of the root's value. The others' value is not read.", value, root);
  def_exchange(type, "scatter", scatter, "The root's parts[rank]. The others' parts are not read.", parts, root);
  def_exchange(type, "all_to_all", all_to_all, "Sends parts[r] to rank r, and gives what each rank has sent.", parts);
  def_exchange(type, "send", send, "Gives the value to one other rank, and waits for its recv.", value, "to"_a.none());
  def_exchange(type, "recv", recv, "The value of that rank's next send.", "source"_a.none());
}

void def_wait(nb::class_<Session>& type, const char* name, decltype(&Communicator::barrier) call, const char* doc) {
  const auto function = [call](Session& self, Any label, Any timeout, Any refusal) {
    const CallOptions options = options_of({label, timeout, refusal});
    const Caller caller;
    self.run([&](Communicator& comm) { (comm.*call)(options, caller.site()); });
  };
  def_call(type, name, doc, function, nb::kw_only());
}

void bind_calls(nb::class_<Session>& type) {
  def_reduce(type, "all_reduce", all_reduce, "Reduces values by key, over the union of all ranks' keys.");
  def_reduce(type, "all_reduce_in_place", all_reduce_in_place, "Writes the result into the value's own tensors.");
  def_reduce(type, "all_reduce_async", all_reduce_async, "Starts an all_reduce. Leave the tensors alone meanwhile.");
  def_reduce(type, "all_reduce_in_place_async", all_reduce_in_place_async,
             "Starts an all_reduce_in_place. Leave the value alone until get().");
  def_wait(type, "barrier", &Communicator::barrier, "Returns once every rank has called it.");
  def_wait(type, "commit", &Communicator::commit, "A barrier that returns on all survivors, or on none.");
  def_wait(type, "join", &Communicator::join, "Follows the others' calls with no data, until all ranks have joined.");
  def_call(
      type, "broadcast_in_place", "Makes the value equal to the root's, in its own tensors.",
      [](Session& self, Any value, Any root, Any label, Any timeout, Any refusal) {
        CallOptions given = options_of({label, timeout, refusal});
        const int rank = int_of("root", root, given.refusal);
        broadcast_in_place(self, value, rank,
                           {.label = given.label, .timeout = given.timeout, .refusal = given.refusal});
      },
      "value"_a.none(), "root"_a.none() = 0, nb::kw_only());
  def_call(
      type, "agree", "Tells which keys and types the ranks hold, and moves no values.",
      [](Session& self, Any value, Any label, Any timeout, Any refusal) {
        return agree(self, value, options_of({label, timeout, refusal}));
      },
      "value"_a.none(), nb::kw_only());
  def_call(
      type, "split", "A communicator of the ranks that give the same color.",
      [](Session& self, Any color, Any label, Any timeout, Any refusal) {
        CallOptions options = options_of({label, timeout, refusal});
        const int group = int_of("color", color, options.refusal);
        return split(self, group, options);
      },
      "color"_a.none(), nb::kw_only());
}

void bind_communicator(nb::module_& module) {
  nb::class_<Session> type(module, "Communicator",
                           "One rank's end of a group. All ranks make the same calls in the same order.");
  bind_calls(type);
  bind_exchanges(type);
  type.def_ro("rank", &Session::rank)
      .def_ro("size", &Session::size)
      .def_ro("local_rank", &Session::local_rank, "This rank's place among those on its host.")
      .def_ro("original_rank", &Session::original_rank, "This process's rank at connect().")
      .def_prop_ro(
          "lost", [](const Session& self) { return list_of(self.lost); },
          "The original ranks that recoveries have left behind.")
      .def(
          "recover",
          [](Session& self, Any min_size, Any timeout) { return self.recover(recover_options_of(min_size, timeout)); },
          nb::kw_only(), "min_size"_a.none() = 1, "timeout"_a = nb::none(),
          "A communicator of the survivors, after PeerFailedError or PeerAbortedError.")
      .def_prop_ro("closed", &Session::is_closed)
      .def("stats", stats_of, "This rank's totals. Waits for the async calls.")
      .def(
          "abort", [](Session& self, Any reason) { self.abort(string_of(nb::str(reason))); }, "reason"_a,
          "Ends the communicator. Every other rank raises PeerAbortedError with this reason.")
      .def("close", &Session::close, "Finishes the async calls, and leaves the group.")
      .def("__enter__", [](Any self) { return nb::borrow(self); })
      .def("__exit__", [](Session& self, const nb::args& outcome) {
        const nb::object exception = outcome[1];
        // Within the block, `comm = comm.recover()` has put another in its place.
        const nb::object latest = nb::find(self.latest() != nullptr ? *self.latest() : self);
        for (Session* const session : {&nb::cast<Session&>(latest), &self}) {
          if (!exception.is_none() && PyErr_GivenExceptionMatches(exception.ptr(), PyExc_SystemExit) == 0)
            session->abort(reason_of(exception));
          session->close();
        }
      });
  module.def("connect", connect, "keywords"_a);
  module.def(
      "close_all", [](Any exception) { Session::close_all(exception.is_none() ? "" : reason_of(exception)); },
      "exception"_a.none());
}

}  // namespace
}  // namespace dictcomm::python

NB_MODULE(_native, module) {  // NOLINT(readability-identifier-naming)
  namespace python = dictcomm::python;
  nanobind::set_leak_warnings(false);  // a program may keep a communicator until its very end
  python::import_numpy();
  nanobind::register_exception_translator(python::raise_error);
  module.attr("version") = DICTCOMM_VERSION;
  python::bind_results(module);
  python::bind_communicator(module);
  python::bind_local_functions(module);
}
