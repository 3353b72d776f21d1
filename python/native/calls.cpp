#include "python/native/calls.hpp"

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

void refresh_input(nb::handle value, const Input& input) {
  or_error("the result", [&] { refresh(value, input.dict); });
}

}  // namespace

nb::object all_reduce(Session& session, nb::handle value, ReduceOptions options) {
  const Input input(value, Conversion{Purpose::reduce}, options);
  const auto call = [&](Communicator& comm, const Loader<Reduced>& loader) {
    return Loading::all_reduce(comm, input.dict, options, input.caller.site(), loader);
  };
  return call_and_unpack<Reduced>(session, "all_reduce", input.needs_user_code, call,
                                  [&input](const Reduced& reduced) { return unpack_reduced(reduced, input); });
}

Contributions all_reduce_in_place(Session& session, nb::handle value, ReduceOptions options) {
  Input input(value, Conversion{Purpose::in_place}, options);
  Contributions result;
  session.run([&](Communicator& comm) { result = comm.all_reduce_in_place(input.dict, options, input.caller.site()); });
  refresh_input(value, input);
  return result;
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

}  // namespace dictcomm::python
