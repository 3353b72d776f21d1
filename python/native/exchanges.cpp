#include "python/native/exchanges.hpp"

#include "python/native/allocator.hpp"
#include "python/native/streams.hpp"

namespace dictcomm::python {
namespace {

using detail::Loading;
using Kind = Loading::Kind;

/// What a rank gives.
enum class Gift { nothing, value, parts };

/// A call's input. What cannot be packed becomes this rank's refusal, which all ranks then raise.
struct Input : Streams {
  /// `keeper` is this rank if it is to get a value back from itself.
  Input(Gift gift, nb::handle given, Sending& how, std::optional<int> keeper) : keeper_(keeper) {
    GatherOptions& options = how.options;
    if (!options.refusal.empty()) return;
    try {
      if (gift == Gift::value) add(given, for_rank(keeper, how.conversion));
      if (gift == Gift::parts) add_parts(given, how.conversion);
      options.stream = or_unfit([this] { return loan.stream(); });
      options.allocator = torch_allocator(options.stream);
    } catch (const Unfit& unfit) {
      options.refusal = unfit.text(gift == Gift::parts ? "parts" : "value");
    }
  }

  void add_parts(nb::handle parts, const Conversion& conversion) {
    if (!PyList_Check(parts.ptr()) && !PyTuple_Check(parts.ptr()))
      throw Unfit{"is of type " + string_of(nb::inst_name(parts)) + "; it must be a list with a value for each rank"};
    const nb::object held = or_unfit([parts] { return take(PySequence_Tuple(parts.ptr())); });
    for (const nb::handle part : held) {
      try {
        add(part, for_rank(static_cast<int>(dicts.size()), conversion));
      } catch (Unfit& unfit) {
        unfit.within(nb::int_(dicts.size()));
        throw;
      }
    }
  }

  Dict take_first() { return dicts.empty() ? Dict() : std::move(dicts[0]); }

  nb::object unpack_from(int sender, const Dict& dict, const Conversion& conversion) {
    try {
      return unpack(dict, for_rank(sender, conversion));
    } catch (const Unfit& unfit) {
      throw Error(Errc::invalid_argument, unfit.text("rank " + std::to_string(sender) + "'s value"));
    }
  }

  /// A list of every rank's value; or, given a sender, that one's value if it has come.
  nb::object unpack_all(const std::vector<Dict>& received, std::optional<int> sender, const Conversion& conversion) {
    if (sender) return received.empty() ? nb::none() : unpack_from(*sender, received[0], conversion);
    nb::list all;
    for (int rank = 0; rank < std::ssize(received); ++rank) all.append(unpack_from(rank, received[rank], conversion));
    return all;
  }

  const Caller caller;

 private:
  Conversion for_rank(std::optional<int> rank, Conversion conversion) {
    if (rank && rank == keeper_) conversion.atoms = &atoms_;
    return conversion;
  }

  const std::optional<int> keeper_;
  Atoms atoms_;
};

std::optional<int> keeper_of(const Session& session, Kind kind, int root) {
  const bool keeps = kind != Kind::send && kind != Kind::recv && (kind != Kind::gather || root == session.rank);
  return keeps ? std::optional(session.rank) : std::nullopt;
}

nb::object exchange(Kind kind, const char* name, Session& session, Sending& how, Gift gift, nb::handle given,
                    int rank) {
  Input input(gift, given, how, keeper_of(session, kind, rank));
  const auto call = [&](Communicator& comm, const detail::Loader<std::vector<Dict>>& loader) {
    return Loading::exchange(comm, kind, input.dicts, rank, how.options, input.caller.site(), loader);
  };
  const bool is_from_all = kind == Kind::all_gather || kind == Kind::gather || kind == Kind::all_to_all;
  return call_and_unpack<std::vector<Dict>>(
      session, name, input.needs_user_code, call, [&](const std::vector<Dict>& dicts) {
        return input.unpack_all(dicts, is_from_all ? std::nullopt : std::optional(rank), how.conversion);
      });
}

/// With no peer there is nobody to share an error with.
int peer_of(const char* name, nb::handle given) {
  std::string complaint;
  const int peer = int_of(name, given, complaint);
  if (!complaint.empty()) throw Error(Errc::invalid_argument, complaint);
  return peer;
}

}  // namespace

nb::object all_gather(Session& session, Sending how, nb::handle value) {
  return exchange(Kind::all_gather, "all_gather", session, how, Gift::value, value, 0);
}

Pending* all_gather_async(Session& session, Sending how, nb::handle value) {
  return start<std::vector<Dict>>(
      session, std::make_unique<Input>(Gift::value, value, how, session.rank),
      [&how](Communicator& comm, Input& input) {
        return Loading::all_gather_async(comm, input.take_first(), how.options, input.caller.site());
      },
      [&session, conversion = how.conversion](const std::vector<Dict>& dicts, Input& input) {
        return unpack_alone(session, "all_gather", [&] { return input.unpack_all(dicts, std::nullopt, conversion); });
      });
}

nb::object gather(Session& session, Sending how, nb::handle value, nb::handle root) {
  return exchange(Kind::gather, "gather", session, how, Gift::value, value, int_of("root", root, how.options.refusal));
}

void gather_each(Session& session, Sending how, nb::handle value, nb::handle root, nb::handle take) {
  const int rank = int_of("root", root, how.options.refusal);
  if (rank == session.rank && PyCallable_Check(take.ptr()) == 0 && how.options.refusal.empty())
    how.options.refusal = "take is " + repr_of(take) + "; it must be a function of a rank and its value";
  Input input(Gift::value, value, how, keeper_of(session, Kind::gather, rank));
  nb::object cause;
  const auto take_part = [&](int sender, Dict dict) {
    const nb::gil_scoped_acquire gil;
    try {
      const nb::object part = input.unpack_from(sender, std::exchange(dict, {}), how.conversion);
      take(sender, part);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) abort_for_interruption(session);
      cause = nb::borrow(error.value());
      if (const nb::object trace = error.traceback()) PyException_SetTraceback(cause.ptr(), trace.ptr());
      throw std::runtime_error(reason_of(cause));
    }
  };
  try {
    const Dict dict = input.take_first();
    session.run([&](Communicator& comm) {
      Loading::gather_each(comm, dict, rank, take_part, how.options, input.caller.site());
    });
  } catch (const Error& error) {
    if (!cause) throw;
    set_error(error, cause);
    throw nb::python_error();
  }
}

nb::object broadcast(Session& session, Sending how, nb::handle value, nb::handle root) {
  const int rank = int_of("root", root, how.options.refusal);
  return exchange(Kind::broadcast, "broadcast", session, how, rank == session.rank ? Gift::value : Gift::nothing, value,
                  rank);
}

nb::object scatter(Session& session, Sending how, nb::handle parts, nb::handle root) {
  const int rank = int_of("root", root, how.options.refusal);
  return exchange(Kind::scatter, "scatter", session, how, rank == session.rank ? Gift::parts : Gift::nothing, parts,
                  rank);
}

nb::object all_to_all(Session& session, Sending how, nb::handle parts) {
  return exchange(Kind::all_to_all, "all_to_all", session, how, Gift::parts, parts, 0);
}

void send(Session& session, Sending how, nb::handle value, nb::handle to) {
  exchange(Kind::send, "send", session, how, Gift::value, value, peer_of("to", to));
}

nb::object recv(Session& session, Sending how, nb::handle source) {
  return exchange(Kind::recv, "recv", session, how, Gift::nothing, {}, peer_of("source", source));
}

}  // namespace dictcomm::python
