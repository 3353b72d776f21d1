#include "python/native/values.hpp"

namespace dictcomm::python {
namespace {

// The library's own max_depth comes later. This only keeps a cycle from overflowing the stack.
constexpr int kDeepest = 500;

std::optional<std::int64_t> as_int64(nb::handle integer) {
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  return overflow == 0 ? std::optional(value) : std::nullopt;
}

bool is_integer(nb::handle key) { return PyLong_Check(key.ptr()) || is_numpy_integer(key); }

[[noreturn]] void refuse_key(nb::handle key, const char* other_remedy = "") {
  throw Unfit{"has a key of type " + string_of(nb::inst_name(key)) + "; make it a str or an int" + other_remedy};
}

class Packer {
 public:
  Packer(const Conversion& conversion, Packed& packed) : conversion_(conversion), packed_(packed) {}

  Value pack(nb::handle object, int depth) {
    PyObject* const raw = object.ptr();
    if (PyFloat_CheckExact(raw)) return PyFloat_AS_DOUBLE(raw);
    if (raw == Py_None) return {};
    if (PyBool_Check(raw)) return raw == Py_True;
    if (const auto integer = PyLong_CheckExact(raw) ? as_int64(object) : std::nullopt) return *integer;
    if (depth == kDeepest) throw Unfit{"is nested too deeply, or contains itself"};
    return or_unfit([&] { return pack_compound(object, depth + 1); });
  }

 private:
  Value pack_compound(nb::handle object, int depth) {
    PyObject* const raw = object.ptr();
    if (PyUnicode_CheckExact(raw)) {
      nb::object spare;
      return view_of(object, spare);
    }
    if (PyBytes_CheckExact(raw)) {
      const auto* first = reinterpret_cast<const std::byte*>(PyBytes_AS_STRING(raw));
      return Bytes(first, first + PyBytes_GET_SIZE(raw));
    }
    if (PyDict_CheckExact(raw)) return pack_dict(object, depth);
    if (PyList_CheckExact(raw)) return pack_items(object, depth);
    if (PyTuple_CheckExact(raw)) return Value::tagged(kTupleTag, pack_items(object, depth));
    const Access access = conversion_.purpose == Purpose::send        ? Access::exact
                          : conversion_.purpose == Purpose::overwrite ? Access::write
                                                                      : Access::elements;
    std::optional<Value> array = pack_array(object, access, packed_.loan);
    return array ? std::move(*array) : pack_state(object, depth, conversion_.purpose);
  }

  /// concat joins lists, and opens none of their items but for the ids that `unique_by` may name.
  Value pack_item(nb::handle item, int depth) {
    if (conversion_.purpose != Purpose::join || PyUnicode_CheckExact(item.ptr()) || PyFloat_CheckExact(item.ptr()) ||
        PyLong_CheckExact(item.ptr()))
      return pack(item, depth);
    std::optional<Value> array = pack_array(item, Access::exact, packed_.loan);
    return array ? std::move(*array) : pack_state(item, depth, Purpose::keep);
  }

  Value pack_state(nb::handle object, int depth, Purpose purpose) {
    static PyObject* to_state = nullptr;
    if (to_state == nullptr) to_state = from_package("dictcomm._values", "to_state").ptr();
    const nb::object pair =
        nb::handle(to_state)(object, static_cast<int>(purpose), conversion_.allow_pickle, conversion_.aside);
    const std::string tag = string_of(pair[0]);
    packed_.needs_user_code |= tag == "pickle" || tag.starts_with(kClassTag);
    Value state = pack(pair[1], depth);
    return tag.empty() ? state : Value::tagged(tag, std::move(state));
  }

  // A to_state may change any container, so each item is held, and each length read anew.
  List pack_items(nb::handle sequence, int depth) {
    List items;
    items.reserve(PySequence_Fast_GET_SIZE(sequence.ptr()));
    try {
      while (std::ssize(items) < PySequence_Fast_GET_SIZE(sequence.ptr()))
        items.push_back(pack_item(nb::borrow(PySequence_Fast_GET_ITEM(sequence.ptr(), items.size())), depth));
    } catch (Unfit& unfit) {
      unfit.within(nb::int_(items.size()));
      throw;
    }
    return items;
  }

  template <class Visit>
  static void for_each_entry(nb::handle dict, Visit visit) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    const Py_ssize_t size = PyDict_GET_SIZE(dict.ptr());
    for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, &key, &value) != 0;) {
      const nb::object held = nb::borrow(key);
      try {
        visit(held, nb::borrow(value));
      } catch (Unfit& unfit) {
        unfit.within(held);
        throw;
      }
      if (PyDict_GET_SIZE(dict.ptr()) != size) throw Unfit{"changed its size while it was read"};
    }
  }

  Value pack_dict(nb::handle object, int depth) {
    const bool is_exact = conversion_.purpose == Purpose::send;
    PyObject* key = nullptr;
    for (Py_ssize_t position = 0; is_exact && PyDict_Next(object.ptr(), &position, &key, nullptr) != 0;) {
      if (!PyUnicode_CheckExact(key) && !(PyLong_CheckExact(key) && as_int64(key))) return pack_pairs(object, depth);
    }
    Dict dict;
    for_each_entry(object, [&](nb::handle name, nb::handle value) {
      Value& place = dict[key_of(name)];
      place = pack(value, depth);
    });
    return dict;
  }

  Value pack_pairs(nb::handle object, int depth) {
    List pairs;
    bool has_other_keys = false;
    for_each_entry(object, [&](nb::handle key, nb::handle /*value*/) {
      if (PyUnicode_Check(key.ptr()) || is_integer(key)) return;
      if (!conversion_.allow_pickle) refuse_key(key, ", or pass allow_pickle=True on all ranks");
      has_other_keys = true;
    });
    if (has_other_keys) return pack_state(object, depth, conversion_.purpose);
    for_each_entry(object, [&](nb::handle key, nb::handle value) {
      pairs.push_back(pack(key, depth));
      pairs.push_back(pack(value, depth));
    });
    return Value::tagged(kPairsTag, std::move(pairs));
  }

  const Conversion& conversion_;
  Packed& packed_;
};

}  // namespace

Key key_of(nb::handle key) {
  nb::object spare;
  if (PyUnicode_Check(key.ptr())) return view_of(key, spare);
  if (!is_integer(key)) refuse_key(key);
  if (const auto integer = as_int64(key)) return *integer;
  throw Unfit{"has a key beyond 64 bits, which this call cannot match; make it a str"};
}

void Unfit::within(nb::handle key) {
  constexpr std::size_t kLongest = 300;
  if (path.size() < kLongest) {
    path = '[' + repr_of(key) + ']' + path;
  } else if (!path.starts_with("...")) {
    path = "..." + path;
  }
}

void pack(nb::handle object, const Conversion& conversion, Packed& packed) {
  static const Key whole = kWholeKey;
  Value value = Packer(conversion, packed).pack(object, 0);
  if (value.kind() == Value::Kind::dict && !value.as<Dict>().contains(whole)) {
    packed.dict = std::move(value).as<Dict>();
  } else {
    packed.dict[whole] = std::move(value);
  }
}

}  // namespace dictcomm::python
