#include "python/native/streams.hpp"

namespace dictcomm::python {
namespace {

using Kind = Value::Kind;

class Unpacker {
 public:
  explicit Unpacker(const Conversion& conversion) : conversion_(conversion) {}

  nb::object unpack(const Value& value) {
    if (value.kind() == Kind::real) return take(PyFloat_FromDouble(value.as<double>()));
    return or_unfit([&] { return unpack_other(value); });
  }

  nb::object unpack(const Dict& dict, nb::object into) {
    for (const auto& [key, value] : dict) set(into, object_of(key), value);
    return into;
  }

 private:
  nb::object unpack_other(const Value& value) {
    switch (value.kind()) {
      case Kind::boolean:
        return nb::bool_(value.as<bool>());
      case Kind::integer:
        return take(PyLong_FromLongLong(value.as<std::int64_t>()));
      case Kind::string:
        return str_of(value.as<std::string_view>());
      case Kind::bytes:
        return nb::bytes(value.as<Bytes>().data(), value.as<Bytes>().size());
      case Kind::tensor:
        return unpack_array(value.as<Tensor>(), {});
      case Kind::list:
        return unpack_items(value.as<List>());
      case Kind::dict:
        return unpack(value.as<Dict>(), nb::dict());
      case Kind::tagged:
        return unpack_tagged(value.tag(), value.untagged());
      default:
        return nb::none();
    }
  }

  // A reduction may leave a tag on null, or on the number of a rank that gave no tensor.
  nb::object unpack_tagged(std::string_view tag, const Value& inner) {
    if (tag == detail::packed::kTag) return read_stream(inner, conversion_);
    if (inner.is_null() && conversion_.purpose != Purpose::send) return nb::none();
    if (is_array_tag(tag)) return inner.kind() == Kind::tensor ? unpack_array(inner.as<Tensor>(), tag) : unpack(inner);
    if (tag == kTupleTag) return take(PyList_AsTuple(unpack_items(inner.as<List>()).ptr()));
    if (tag == detail::packed::kPairsTag) {
      const List& pairs = inner.as<List>();
      if (pairs.size() % 2 != 0) throw Unfit{"has a key without a value"};
      nb::object dict = nb::dict();
      for (std::size_t i = 0; i < pairs.size(); i += 2) set(dict, unpack(pairs[i]), pairs[i + 1]);
      return dict;
    }
    return values_function<"from_state">()(str_of(tag), unpack(inner), conversion_.allow_pickle, conversion_.aside);
  }

  nb::object unpack_items(const List& items) {
    nb::object list = take(PyList_New(std::ssize(items)));
    for (Py_ssize_t i = 0; i < std::ssize(items); ++i) {
      try {
        PyList_SET_ITEM(list.ptr(), i, unpack(items[i]).release().ptr());
      } catch (Unfit& unfit) {
        unfit.within(nb::int_(i));
        throw;
      }
    }
    return list;
  }

  void set(nb::handle dict, nb::handle key, const Value& value) {
    try {
      if (PyDict_SetItem(dict.ptr(), key.ptr(), unpack(value).ptr()) != 0) throw nb::python_error();
    } catch (Unfit& unfit) {
      unfit.within(key);
      throw;
    }
  }

  const Conversion& conversion_;
};

Kind bare_kind(const Value& value) { return value.kind() == Kind::tagged ? bare_kind(value.untagged()) : value.kind(); }

nb::object refreshed(nb::handle old, const Value& value);

void refresh_dict(nb::handle object, const Dict& dict) {
  for (const auto& [key, value] : dict) {
    const nb::object name = object_of(key);
    const nb::object old = nb::borrow(PyDict_GetItem(object.ptr(), name.ptr()));
    const nb::object fresh = refreshed(old, value);
    if (!fresh.is(old)) object[name] = fresh;
  }
  // A broadcast replaces a dict that holds no tensor, which may so lose keys.
  if (nb::len(object) == dict.size()) return;
  for (const nb::handle name : nb::list(object)) {
    if (!dict.contains(key_of(name))) nb::del(object[name]);
  }
}

/// Arrays have been written to, dicts and lists are updated, and all else is replaced. `old` may be null.
nb::object refreshed(nb::handle old, const Value& value) {
  const Kind kind = old ? bare_kind(value) : Kind::null;
  if (kind == Kind::tensor && is_borrowed(old)) return nb::borrow(old);
  if (kind == Kind::dict && PyDict_Check(old.ptr())) {
    refresh_dict(old, value.as<Dict>());
    return nb::borrow(old);
  }
  if (kind == Kind::list && (PyList_Check(old.ptr()) || PyTuple_Check(old.ptr()))) {
    nb::list items;
    for (const Value& item : value.as<List>())
      items.append(refreshed(items.size() < nb::len(old) ? nb::object(old[items.size()]) : nb::object(), item));
    if (value.tag() == kTupleTag) return nb::tuple(items);
    if (PyTuple_Check(old.ptr())) return items;
    if (PyList_SetSlice(old.ptr(), 0, PY_SSIZE_T_MAX, items.ptr()) != 0) throw nb::python_error();
    return nb::borrow(old);
  }
  return Unpacker({Purpose::in_place}).unpack(value);
}

void check_classes(const Value& mine, const Value& reduced) {
  if (is_class_tag(mine.tag()) && mine.tag() != reduced.tag() && bare_kind(reduced) != Kind::null)
    throw Unfit{"is of type " + std::string(mine.tag().substr(mine.tag().find(':') + 1)) +
                ", and of another on a lower rank"};
  if (mine.kind() == Kind::tagged) return check_classes(mine.untagged(), reduced.untagged());
  if (mine.kind() != reduced.kind()) return;
  if (mine.kind() == Kind::dict) return python::check_classes(mine.as<Dict>(), reduced.as<Dict>());
  for (std::size_t i = 0; mine.kind() == Kind::list && i < mine.as<List>().size(); ++i)
    check_classes(mine.as<List>()[i], reduced.as<List>().at(i));
}

const Value* whole_of(const Dict& dict) {
  static const Key whole = kWholeKey;
  const Value* value = dict.find(whole);
  if (value == nullptr || dict.size() == 1) return value;
  throw Error(Errc::schema_mismatch, "some ranks gave a dict and others did not; give a dict on all, if only {}");
}

}  // namespace

nb::object unpack(const Dict& dict, const Conversion& conversion, nb::object into) {
  const CollectorPause pause;
  if (const Value* whole = whole_of(dict)) return Unpacker(conversion).unpack(*whole);
  return Unpacker(conversion).unpack(dict, into ? std::move(into) : nb::dict());
}

void refresh(nb::handle object, const Dict& dict) {
  if (const Value* whole = whole_of(dict)) {
    refreshed(object, *whole);
  } else if (PyDict_Check(object.ptr())) {
    refresh_dict(object, dict);
  }
}

void check_classes(const Dict& mine, const Dict& reduced) {
  for (const auto& [key, value] : mine) {
    try {
      if (const Value* theirs = reduced.find(key)) check_classes(value, *theirs);
    } catch (Unfit& unfit) {
      unfit.within(object_of(key));
      throw;
    }
  }
}

}  // namespace dictcomm::python
