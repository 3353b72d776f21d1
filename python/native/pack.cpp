#include "python/native/values.hpp"

namespace dictcomm::python {
namespace {

// The library's own max_depth comes later. This only keeps a cycle from overflowing the stack.
constexpr int kDeepest = 500;

bool is_integer(nb::handle key) { return PyLong_Check(key.ptr()) || is_numpy_integer(key); }

std::uint64_t made_keys = 0;

bool is_key(nb::handle name, const Key& key) {
  if (key.is_integer()) return is_integer(name) && as_int64(name) == key.integer();
  nb::object spare;
  return PyUnicode_Check(name.ptr()) && view_of(name, spare) == key.text();
}

/// Gives `value` this tag, unless that is empty, and returns the place beneath it.
Value& beneath(std::string_view tag, Value& value) {
  if (tag.empty()) return value;
  if (value.tag() != tag) value = Value::tagged(tag, {});
  return const_cast<Value&>(value.untagged());
}

/// Each function writes over `into`, which may hold anything.
class Packer {
 public:
  Packer(const Conversion& conversion, Packed& packed) : conversion_(conversion), packed_(packed) {}

  void pack(nb::handle object, Value& into, int depth) {
    PyObject* const raw = object.ptr();
    packed_.bytes += sizeof(detail::DictNode);
    if (PyFloat_CheckExact(raw)) {
      into = PyFloat_AS_DOUBLE(raw);
    } else if (raw == Py_None) {
      into = nullptr;
    } else if (PyBool_Check(raw)) {
      into = raw == Py_True;
    } else if (const auto integer = PyLong_CheckExact(raw) ? as_int64(object) : std::nullopt) {
      into = *integer;
    } else if (depth == kDeepest) {
      throw Unfit{"is nested too deeply, or contains itself"};
    } else {
      or_unfit([&] { pack_compound(object, into, depth + 1); });
    }
  }

 private:
  void pack_compound(nb::handle object, Value& into, int depth) {
    PyObject* const raw = object.ptr();
    const Access access = conversion_.purpose == Purpose::in_place ? Access::write : Access::elements;
    if (PyUnicode_CheckExact(raw)) {
      nb::object spare;
      into = view_of(object, spare);
      packed_.bytes += PyUnicode_GET_LENGTH(raw);
    } else if (PyBytes_CheckExact(raw)) {
      const auto* first = reinterpret_cast<const std::byte*>(PyBytes_AS_STRING(raw));
      into = Bytes(first, first + PyBytes_GET_SIZE(raw));
      packed_.bytes += PyBytes_GET_SIZE(raw);
    } else if (PyDict_CheckExact(raw)) {
      pack_dict(object, into, depth);
    } else if (PyList_CheckExact(raw) || PyTuple_CheckExact(raw)) {
      pack_items(object, PyList_CheckExact(raw) ? into : beneath(kTupleTag, into), depth);
    } else {
      pack_other(object, access, conversion_.purpose, into, depth);
    }
  }

  /// concat joins lists, and opens none of their items but for the ids that `unique_by` may name.
  void pack_item(nb::handle item, Value& into, int depth) {
    if (conversion_.purpose != Purpose::join || PyUnicode_CheckExact(item.ptr()) || PyFloat_CheckExact(item.ptr()) ||
        PyLong_CheckExact(item.ptr()))
      return pack(item, into, depth);
    pack_other(item, Access::exact, Purpose::keep, into, depth);
  }

  void pack_other(nb::handle object, Access access, Purpose purpose, Value& into, int depth) {
    std::optional<Array> array = view_array(object, access, packed_.loan);
    if (!array) return pack_state(object, purpose, into, depth);
    beneath(array->tag, into) = std::move(array->tensor);
    packed_.bytes += sizeof(detail::TensorState);
  }

  void pack_state(nb::handle object, Purpose purpose, Value& into, int depth) {
    const nb::object pair = values_function<"to_state">()(object, static_cast<int>(purpose), conversion_.aside);
    const std::string tag = string_of(pair[0]);
    packed_.needs_user_code |= is_class_tag(tag);
    pack(pair[1], beneath(tag, into), depth);
  }

  // A to_state may change any container, so each item is held, and each length read anew.
  void pack_items(nb::handle sequence, Value& into, int depth) {
    const auto length = [sequence] { return static_cast<std::size_t>(PySequence_Fast_GET_SIZE(sequence.ptr())); };
    if (into.kind() != Value::Kind::list || into.as<List>().size() != length()) into = List(length());
    List& items = into.as<List>();
    std::size_t index = 0;
    try {
      for (; index < length(); ++index) {
        pack_item(nb::borrow(PySequence_Fast_GET_ITEM(sequence.ptr(), index)),
                  index < items.size() ? items[index] : items.emplace_back(), depth);
      }
    } catch (Unfit& unfit) {
      unfit.within(nb::int_(index));
      throw;
    }
    items.resize(index);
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

  void pack_dict(nb::handle object, Value& into, int depth) {
    if (into.kind() != Value::Kind::dict || into.as<Dict>().size() != nb::len(object)) into = Dict();
    Dict& dict = into.as<Dict>();
    auto old = dict.begin();  // the first entry that has not been written over
    const auto erase_old = [&] {
      while (old != dict.end()) dict.erase(Key((old++)->key));
    };
    for_each_entry(object, [&](nb::handle name, nb::handle value) {
      if (old != dict.end() && is_key(name, old->key)) return pack(value, (old++)->value, depth);
      erase_old();
      ++made_keys;
      pack(value, dict[key_of(name)], depth);
    });
    erase_old();
  }

  const Conversion& conversion_;
  Packed& packed_;
};

}  // namespace

Key key_of(nb::handle key) {
  nb::object spare;
  if (PyUnicode_Check(key.ptr())) return view_of(key, spare);
  if (!is_integer(key)) throw Unfit{"has a key of type " + string_of(nb::inst_name(key)) + "; make it a str or an int"};
  if (const auto integer = as_int64(key)) return *integer;
  throw Unfit{"has a key beyond 64 bits, which this call cannot match; make it a str"};
}

std::uint64_t keys_made() { return made_keys; }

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
  Value value = std::exchange(packed.dict, {});
  Packer(conversion, packed).pack(object, value, 0);
  if (value.kind() == Value::Kind::dict && !value.as<Dict>().contains(whole)) {
    packed.dict = std::move(value).as<Dict>();
  } else {
    packed.dict[whole] = std::move(value);
  }
}

}  // namespace dictcomm::python
