#include <algorithm>

#include "python/native/streams.hpp"

namespace dictcomm::python {
namespace {

using detail::ByteReader;
using detail::throw_corrupt;
using detail::packed::Step;
namespace packed = detail::packed;

class StreamReader {
 public:
  StreamReader(const Value& value, const Conversion& conversion)
      : source_(value),
        reader_(source_.steps()),
        conversion_(conversion),
        groups_(source_.groups()),
        next_atom_(conversion.atoms != nullptr ? conversion.atoms->data() : nullptr) {}

  nb::object run() {
    nb::object object = read(0);
    if (reader_.left() != 0) throw_corrupt("a stream holds more than one value");
    return object;
  }

 private:
  static constexpr std::size_t kUnshared = SIZE_MAX;

  /// What has been made of a group of names.
  struct Group {
    nb::object keys;   // a tuple
    nb::object blank;  // from their second use on, a dict of them to copy
    std::optional<Codec> codec;
  };

  /// `make(value)`, unless this process has written the stream and so has the object.
  template <class Make, class T>
  [[gnu::always_inline]] nb::object atom(Make make, T value) {
    return next_atom_ != nullptr ? std::move(*next_atom_++) : make(value);
  }
  static nb::object integer_of(std::int64_t integer) { return take(PyLong_FromLongLong(integer)); }
  static nb::object real_of(double real) { return take(PyFloat_FromDouble(real)); }
  static nb::object text_of(std::string_view text) { return str_of(text); }
  static nb::object bytes_of(detail::ByteView bytes) {
    return take(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes)));
  }

  [[gnu::always_inline]] nb::object read(int depth) {
    const auto code = reader_.get<std::uint8_t>();
    if (code == static_cast<std::uint8_t>(Step::real)) return atom(real_of, reader_.get<double>());
    if (code == static_cast<std::uint8_t>(Step::integer))
      return atom(integer_of, packed::unzigzag(reader_.get_count()));
    return read_other(code, depth);
  }

  nb::object read_other(std::uint8_t code, int depth) {
    if (depth++ > kDeepestStep) throw_corrupt("values are nested too deeply");
    std::size_t share = kUnshared;
    if ((code & packed::kShared) != 0) {
      share = shared_.size();
      shared_.emplace_back(source_.offset_of(reader_) - 1, nb::object());
    }
    nb::object object = or_unfit([&] { return read_step(static_cast<Step>(code & packed::kStepBits), share, depth); });
    if ((code & packed::kReplaced) != 0) object = read(depth);
    return opened(share, std::move(object));
  }

  /// Lets aliases find an object from here on.
  nb::object opened(std::size_t share, nb::object object) {
    if (share != kUnshared) shared_[share].second = object;
    return object;
  }

  nb::object read_step(Step step, std::size_t share, int depth) {
    switch (step) {
      case Step::null:
        return nb::none();
      case Step::no:
      case Step::yes:
        return nb::bool_(step == Step::yes);
      case Step::text:
        return atom(text_of, reader_.get_text());
      case Step::bytes:
        return atom(bytes_of, reader_.get_block());
      case Step::list:
        return read_list(share, depth);
      case Step::tuple:
        return read_tuple(depth);
      case Step::record:
        return read_record(share, depth);
      case Step::pairs:
        return read_pairs(share, depth);
      case Step::tensor:
        return read_array();
      case Step::tagged:
        return read_tagged(share, depth);
      case Step::pickled:
        return read_pickled();
      case Step::alias:
        return read_alias();
      default:
        throw_corrupt("a stream has a step of no known kind");
    }
  }

  nb::object read_alias() {
    const std::uint64_t offset = reader_.get_count();
    const auto found = std::ranges::lower_bound(shared_, offset, {}, &std::pair<std::uint64_t, nb::object>::first);
    if (found == shared_.end() || found->first != offset || !found->second)
      throw_corrupt("an alias points to no object");
    return found->second;
  }

  /// If the items are a column, moves on to its numbers and gives its step.
  std::optional<Step> enter_column(Py_ssize_t length) {
    const Step first = length != 0 ? ByteReader(reader_).get<Step>() : Step::null;
    if (first != Step::integers && first != Step::reals) return std::nullopt;
    return reader_.get<Step>();
  }

  /// A list or a tuple, as `make(length)` gives it.
  nb::object read_column(Step column, Py_ssize_t length, PyObject* (*make)(Py_ssize_t)) {
    const auto filled = [&](auto item_at) {
      nb::object sequence = take(make(length));
      PyObject** const items = PySequence_Fast_ITEMS(sequence.ptr());
      for (Py_ssize_t i = 0; i < length; ++i) items[i] = item_at(i).release().ptr();
      return sequence;
    };
    if (column == Step::integers) {
      const packed::Integers integers(reader_, length);
      return atom(filled, [&integers](Py_ssize_t i) { return integer_of(integers[i]); });
    }
    ByteReader reals(reader_.take(length * sizeof(double)));
    return atom(filled, [&reals](Py_ssize_t /*index*/) { return real_of(reals.get<double>()); });
  }

  /// Calls `set(index, item)` for each item.
  template <class Set>
  void read_items(Py_ssize_t length, int depth, Set set) {
    for (Py_ssize_t i = 0; i < length; ++i) set(i, read_within([i] { return nb::int_(i); }, depth));
  }

  template <class MakeKey>
  [[gnu::always_inline]] nb::object read_within(MakeKey key, int depth) {
    try {
      return read(depth);
    } catch (Unfit& unfit) {
      unfit.within(key());
      throw;
    }
  }

  Py_ssize_t read_length() { return static_cast<Py_ssize_t>(packed::Source::read_length(reader_)); }

  /// Lists that nest could each claim the whole rest of the stream, and so much more memory than all of it can fill.
  Py_ssize_t read_room() {
    const Py_ssize_t length = read_length();
    room_ -= length;
    if (room_ < 0) throw_corrupt("containers claim more items than their stream holds");
    return length;
  }

  nb::object read_list(std::size_t share, int depth) {
    const Py_ssize_t length = read_room();
    if (const auto column = enter_column(length)) {
      nb::object list = read_column(*column, length, PyList_New);
      if (next_atom_ != nullptr) PyObject_GC_Track(list.ptr());
      return list;
    }
    // The user's code may come upon a shared list, which therefore never has gaps.
    nb::object list = opened(share, take(PyList_New(share == kUnshared ? length : 0)));
    read_items(length, depth, [raw = list.ptr(), share](Py_ssize_t index, nb::object item) {
      if (share == kUnshared) {
        PyList_SET_ITEM(raw, index, item.release().ptr());
      } else if (PyList_Append(raw, item.ptr()) != 0) {
        throw nb::python_error();
      }
    });
    return list;
  }

  nb::object read_tuple(int depth) {
    const Py_ssize_t length = read_room();
    if (const auto column = enter_column(length)) return read_column(*column, length, PyTuple_New);
    nb::object tuple = take(PyTuple_New(length));
    bool may_be_in_a_cycle = length == 0;  // the empty one is the interpreter's
    read_items(length, depth, [&](Py_ssize_t index, nb::object item) {
      may_be_in_a_cycle |= PyType_IS_GC(Py_TYPE(item.ptr()));
      PyTuple_SET_ITEM(tuple.ptr(), index, item.release().ptr());
    });
    if (!may_be_in_a_cycle) PyObject_GC_UnTrack(tuple.ptr());  // as the collector would, after a look at each
    return tuple;
  }

  static void set(nb::handle dict, nb::handle key, nb::handle value) {
    if (PyDict_SetItem(dict.ptr(), key.ptr(), value.ptr()) != 0) throw nb::python_error();
  }

  nb::object read_record(std::size_t share, int depth) {
    const std::uint64_t number = reader_.get_count();
    const std::span<const std::string_view> names = source_.names(number);
    room_ -= std::ssize(names);
    if (room_ < 0) throw_corrupt("containers claim more items than their stream holds");
    Group& group = groups_[number];
    if (!group.keys) {
      group.keys = take(PyTuple_New(std::ssize(names)));
      for (Py_ssize_t i = 0; i < std::ssize(names); ++i)
        PyTuple_SET_ITEM(group.keys.ptr(), i, object_of(names[i]).release().ptr());
    } else if (!group.blank) {
      group.blank = nb::dict();
      for (const nb::handle key : group.keys) set(group.blank, key, Py_None);
    }
    nb::object dict = opened(share, take(group.blank ? PyDict_Copy(group.blank.ptr()) : PyDict_New()));
    for (Py_ssize_t i = 0; i < std::ssize(names); ++i) {
      const nb::handle key = PyTuple_GET_ITEM(group.keys.ptr(), i);
      set(dict, key, read_within([key] { return key; }, depth));
    }
    return dict;
  }

  nb::object read_pairs(std::size_t share, int depth) {
    nb::object dict = opened(share, take(PyDict_New()));
    for (Py_ssize_t left = read_length(); left > 0; --left) {
      const nb::object key = read(depth);
      set(dict, key, read_within([&key] { return nb::handle(key); }, depth));
    }
    return dict;
  }

  nb::object read_array() {
    const std::uint64_t group = reader_.get_count();
    return unpack_array(source_.tensor(reader_.get_count()), group != 0 ? source_.tag(group - 1) : "");
  }

  nb::object read_state_of_any_type(int depth) {
    const auto step = static_cast<Step>(ByteReader(reader_).get<std::uint8_t>() & packed::kStepBits);
    try {
      return read(depth);
    } catch (Unfit& unfit) {
      if (step == Step::list) unfit.leave_state();
      throw;
    }
  }

  nb::object read_tagged(std::size_t share, int depth) {
    const std::uint64_t number = reader_.get_count();
    const std::string_view tag = source_.tag(number);
    std::optional<Codec>& codec = groups_[number].codec;
    if (!codec) codec.emplace(values_function<"codec_to_receive">()(str_of(tag), conversion_.allow_pickle));
    const auto rebuilt = [tag](PyObject* result) {
      if (result != nullptr) return nb::steal(result);
      nb::python_error error;
      message_of(error);
      throw Unfit{string_of(values_function<"why_not_rebuilt">()(str_of(tag), error.value()))};
    };
    const auto read_state = [&] {
      nb::object state = read_state_of_any_type(depth);
      const nb::handle type = codec->state_type();
      if (PyObject_TypeCheck(state.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) == 0)
        rebuilt(PyErr_Format(PyExc_TypeError, "its state is a %s", Py_TYPE(state.ptr())->tp_name));
      return state;
    };
    const nb::handle from_state = codec->from_state();
    if (codec->shell().is_none()) return rebuilt(PyObject_CallOneArg(from_state.ptr(), read_state().ptr()));
    nb::object object = opened(share, rebuilt(PyObject_CallNoArgs(codec->shell().ptr())));
    const nb::object state = read_state();
    PyObject* const arguments[] = {object.ptr(), state.ptr()};
    rebuilt(PyObject_Vectorcall(from_state.ptr(), arguments, 2, nullptr));
    return object;
  }

  nb::object read_pickled() {
    if (!unpickled_) {
      const nb::bytes pickle(source_.pickle().data(), source_.pickle().size());
      unpickled_ = values_function<"from_state">()("pickle", pickle, conversion_.allow_pickle, nb::none());
    }
    return take(PyObject_GetItem(unpickled_.ptr(), nb::int_(reader_.get_count()).ptr()));
  }

  const packed::Source source_;
  ByteReader reader_;
  const Conversion& conversion_;
  std::vector<Group> groups_;
  nb::object* next_atom_;
  Py_ssize_t room_ = static_cast<Py_ssize_t>(reader_.left());
  std::vector<std::pair<std::uint64_t, nb::object>> shared_;  // by offset; null until an alias may have the object
  nb::object unpickled_;
};

}  // namespace

nb::object read_stream(const Value& packed, const Conversion& conversion) {
  return StreamReader(packed, conversion).run();
}

}  // namespace dictcomm::python
