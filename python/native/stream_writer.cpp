#include <memory_resource>
#include <unordered_map>

#include "python/native/kept_dicts.hpp"
#include "python/native/name_groups.hpp"
#include "python/native/streams.hpp"

namespace dictcomm::python {
namespace {

using detail::ByteWriter;
using detail::packed::Step;
namespace packed = detail::packed;

constexpr Py_ssize_t kShortestColumn = 4;

/// The items of a list or a tuple, and a list that gets each at the first visit, while it is in the cache.
struct Column {
  PyObject* visit(std::size_t index) {
    if (copy && index == copied) PyList_SET_ITEM(copy.ptr(), copied++, Py_NewRef(items[index]));
    return items[index];
  }

  std::span<PyObject* const> items;
  nb::object copy{};
  std::size_t copied = 0;
};

enum class Pickling {
  together,  ///< one pickle holds all the leaves that need it, which is quick and keeps what they share
  each,      ///< that has failed, and they are tried one by one to find the path
  whole      ///< they share an object with the data, which only a pickle of the whole value keeps
};

/// Thrown to have the value written again.
struct Restart {
  Pickling pickling;
};

class StreamWriter {
 public:
  StreamWriter(const Conversion& conversion, Streams& streams, ByteWriter& out, Pickling pickling)
      : conversion_(conversion), streams_(streams), out_(out), pickling_(pickling) {}

  Dict run(nb::handle object) {
    out_.clear();
    if (conversion_.atoms != nullptr) conversion_.atoms->clear();
    out_.extend(sizeof header_);
    tensors_.emplace_back();  // the stream's place
    pickling_ == Pickling::whole ? write_pickled(object) : write(object.ptr(), 0, {});
    header_.names_offset = out_.size();
    write_pickle();
    or_unfit([this] { out_.append(names_.table()); });
    std::memcpy(out_.data(), &header_, sizeof header_);
    tensors_[0] = Tensor::view(out_.data(), DType::u8, {out_.size()});
    static const Key whole = kWholeKey;
    Dict dict;
    dict[whole] = Value::tagged(packed::kTag, std::move(tensors_));
    return dict;
  }

 private:
  struct Depth {
    int steps = 0;
    std::uint64_t containers = 0;
  };
  /// An object that may occur again.
  struct Seen {
    nb::object object;   // so that no other gets its address
    std::size_t offset;  // of the step that an alias points to; 0 until the receiver would have the object
    bool is_mutable = false;
  };
  struct Kind {
    Codec codec;
    std::uint64_t group;
    bool is_pickle;
  };

  void put(Step step, std::uint64_t count) {
    std::byte* const next = out_.extend(1 + detail::kLongestCount);
    *next = static_cast<std::byte>(step);
    out_.end_at(detail::write_count(next + 1, count));
  }

  void flag(std::size_t offset, std::uint8_t bit) { out_.data()[offset] |= std::byte{bit}; }

  void keep_atom(PyObject* atom) const {
    if (conversion_.atoms != nullptr) conversion_.atoms->push_back(nb::borrow(atom));
  }

  void put_alias(std::size_t offset) {
    flag(offset, packed::kShared);
    put(Step::alias, offset);
  }

  /// `owners` of the object's references are known to lead to it only this once.
  [[gnu::always_inline]] void write(PyObject* object, Py_ssize_t owners, Depth depth) {
    if (PyFloat_CheckExact(object)) {
      std::byte* const next = out_.extend(1 + sizeof(double));
      *next = static_cast<std::byte>(Step::real);
      const double real = PyFloat_AS_DOUBLE(object);
      std::memcpy(next + 1, &real, sizeof real);
      keep_atom(object);
    } else if (const auto integer = PyLong_CheckExact(object) ? as_int64(object) : std::nullopt) {
      put(Step::integer, packed::zigzag(*integer));
      keep_atom(object);
    } else if (object == Py_None || PyBool_Check(object)) {
      out_.put(object == Py_None ? Step::null : object == Py_True ? Step::yes : Step::no);
    } else {
      write_once(object, Py_REFCNT(object) > owners, depth);
    }
  }

  /// An immutable object is there for an alias only once it is whole. So one that contains itself is written again
  /// where it recurs, and that copy ends at the mutable object through which it does.
  void write_once(PyObject* raw, bool may_recur, Depth depth) {
    if (depth.steps++ == kDeepestStep) throw Unfit{"is nested too deeply, or contains itself"};
    const nb::object object = nb::borrow(raw);
    const std::size_t offset = out_.size();
    or_unfit([&] {
      if (!may_recur && recurrences_ == 0) return write_object(object, nullptr, depth);
      const auto [entry, is_new] = seen_.try_emplace(raw, Seen{object, 0});
      Seen& seen = entry->second;
      if (seen.offset != 0) return put_alias(seen.offset);
      recurrences_ += is_new ? 0 : 1;
      write_object(object, &seen, depth);
      recurrences_ -= is_new ? 0 : 1;
      if (seen.offset == 0) seen.offset = offset;
      if (seen.offset == offset) return;
      flag(offset, packed::kReplaced);
      put_alias(seen.offset);
    });
  }

  /// For a mutable object, before its step: the receiver has it from the start.
  void open(Seen* seen) const {
    if (seen == nullptr) return;
    seen->offset = out_.size();
    seen->is_mutable = true;
  }

  Depth enter(Depth depth, std::size_t entries) {
    header_.entries += entries;
    header_.depth = std::max(header_.depth, ++depth.containers);
    return depth;
  }

  void write_object(nb::handle object, Seen* seen, Depth depth) {
    PyObject* const raw = object.ptr();
    if (PyUnicode_CheckExact(raw)) {
      nb::object spare;
      write_block(Step::text, raw, view_of(object, spare));
    } else if (PyTuple_CheckExact(raw)) {
      write_items(Step::tuple, raw, depth);
    } else if (PyList_CheckExact(raw)) {
      open(seen);
      write_items(Step::list, raw, depth);
    } else if (PyDict_CheckExact(raw)) {
      open(seen);
      write_dict(raw, depth);
    } else if (PyBytes_CheckExact(raw)) {
      write_block(Step::bytes, raw, {PyBytes_AS_STRING(raw), static_cast<std::size_t>(PyBytes_GET_SIZE(raw))});
    } else if (const auto kind = kinds_.find(Py_TYPE(raw)); kind != kinds_.end()) {
      write_state(object, kind->second, seen, depth);
    } else {
      write_other(object, seen, depth);
    }
  }

  void write_block(Step step, PyObject* atom, std::string_view bytes) {
    keep_atom(atom);
    put(step, bytes.size());
    out_.append(detail::bytes_of(bytes));
  }

  void write_items(Step step, PyObject* sequence, Depth depth) {
    const Py_ssize_t length = PySequence_Fast_GET_SIZE(sequence);
    put(step, length);
    depth = enter(depth, length);
    if (length >= kShortestColumn && write_column(sequence)) return;
    Py_ssize_t index = 0;
    try {
      // A to_state may change any container.
      for (; index < length && PySequence_Fast_GET_SIZE(sequence) == length; ++index)
        write(PySequence_Fast_GET_ITEM(sequence, index), 1, depth);
    } catch (Unfit& unfit) {
      unfit.within(nb::int_(index));
      throw;
    }
    if (index != length) throw Unfit{"changed its size while it was read"};
  }

  /// False, with nothing written, unless all items are floats or all are ints of 64 bits.
  bool write_column(PyObject* sequence) {
    Column column{{PySequence_Fast_ITEMS(sequence), static_cast<std::size_t>(PySequence_Fast_GET_SIZE(sequence))}};
    PyTypeObject* const type = Py_TYPE(column.items.front());
    if ((type != &PyFloat_Type && type != &PyLong_Type) || Py_TYPE(column.items.back()) != type) return false;
    if (conversion_.atoms != nullptr && PyList_CheckExact(sequence)) {
      column.copy = take(PyList_New(std::ssize(column.items)));
      PyObject_GC_UnTrack(column.copy.ptr());
    }
    const std::size_t start = out_.size();
    out_.put(type == &PyFloat_Type ? Step::reals : Step::integers);
    const bool is_whole = type == &PyFloat_Type ? write_reals(column) : write_integers<std::int8_t>(column);
    is_whole ? keep_atom(column.copy ? column.copy.ptr() : sequence) : out_.truncate(start);
    return is_whole;
  }

  bool write_reals(Column& column) {
    std::byte* next = out_.extend(column.items.size() * sizeof(double));
    for (std::size_t i = 0; i < column.items.size(); ++i) {
      PyObject* const item = column.visit(i);
      if (!PyFloat_CheckExact(item)) return false;
      const double real = PyFloat_AS_DOUBLE(item);
      std::memcpy(std::exchange(next, next + sizeof real), &real, sizeof real);
    }
    return true;
  }

  /// Starts again with a wider type at the first item that needs one.
  template <class T>
  bool write_integers(Column& column) {
    const std::size_t start = out_.size();
    out_.put(std::uint8_t{sizeof(T)});
    std::byte* next = out_.extend(column.items.size() * sizeof(T));
    for (std::size_t i = 0; i < column.items.size(); ++i) {
      PyObject* const item = column.visit(i);
      const auto fitting = PyLong_CheckExact(item) ? as_int64(item) : std::nullopt;
      if (!fitting) return false;
      const std::int64_t integer = *fitting;
      if constexpr (sizeof(T) < sizeof integer) {
        using Wider = std::conditional_t<sizeof(T) == 1, std::int16_t,
                                         std::conditional_t<sizeof(T) == 2, std::int32_t, std::int64_t>>;
        if (!std::in_range<T>(integer)) return out_.truncate(start), write_integers<Wider>(column);
      }
      std::memcpy(std::exchange(next, next + sizeof(T)), &integer, sizeof(T));
    }
    return true;
  }

  void write_dict(PyObject* dict, Depth depth) {
    const Py_ssize_t size = PyDict_GET_SIZE(dict);
    depth = enter(depth, size);
    // The entries are held, as a to_state may change any container.
    const std::size_t first = held_.size();
    keys_.clear();
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value) != 0;) {
      if (PyUnicode_CheckExact(key)) keys_.push_back(key);
      held_.push_back(nb::borrow(key));
      held_.push_back(nb::borrow(value));
    }
    const bool is_record = std::ssize(keys_) == size;
    is_record ? put(Step::record, names_.group_of(keys_)) : put(Step::pairs, size);
    for (std::size_t at = first, end = held_.size(); at < end; at += 2) {
      if (!is_record) write_key(held_[at].ptr(), depth);
      try {
        write(held_[at + 1].ptr(), 2, depth);
      } catch (Unfit& unfit) {
        unfit.within(held_[at]);
        throw;
      }
    }
    held_.resize(first);
  }

  void write_key(PyObject* key, Depth depth) {
    try {
      write(key, 2, depth);
    } catch (const Unfit& unfit) {
      throw Unfit{unfit.text("has a key that is unfit: key")};
    }
  }

  void write_other(nb::handle object, Seen* seen, Depth depth) {
    std::optional<Array> array = view_array(object, Access::exact, streams_.loan);
    if (array && seen != nullptr) seen->is_mutable = true;
    if (array && is_enough(*array, object)) return write_array(std::move(*array));
    Codec codec(
        values_function<"codec_to_send">()(object, conversion_.allow_pickle, conversion_.as_torch, array.has_value()));
    nb::object spare;
    const std::string_view tag = view_of(codec.tag(), spare);
    const bool is_pickle = tag == "pickle";
    streams_.needs_user_code |= is_pickle || is_class_tag(tag) || tag == "type" || tag == "ZoneInfo";
    Kind kind{codec, is_pickle || tag.empty() ? 0 : names_.group_of(std::array{codec.tag().ptr()}), is_pickle};
    if (!codec.is_by_type()) return write_state(object, kind, seen, depth);
    types_.push_back(nb::borrow(object.type()));
    write_state(object, kinds_.emplace(Py_TYPE(object.ptr()), kind).first->second, seen, depth);
  }

  /// Whether a tensor's elements are all that is to arrive.
  bool is_enough(const Array& array, nb::handle object) const {
    if (!conversion_.as_torch || !is_torch_tag(array.tag)) return true;
    if (array.tensor.is_contiguous() && nb::len(take(PyObject_GenericGetDict(object.ptr(), nullptr))) == 0) return true;
    return !values_function<"has_more_than_elements">()(object).is(Py_True);
  }

  /// torch's tensors that are one view, as tied weights are in a state dict, travel as one.
  void write_array(Array array) {
    put(Step::tensor, array.tag.empty() ? 0 : 1 + names_.group_of(array.tag));
    const Tensor& tensor = array.tensor;
    std::size_t index = tensors_.size();
    if (tensor.numel() != 0 && is_torch_tag(array.tag)) {
      std::size_t& known = views_.try_emplace(tensor.raw_data(), index).first->second;
      const Tensor* other = known < index ? &tensors_[known].as<Tensor>() : nullptr;
      const bool is_same = other != nullptr && other->raw_data() == tensor.raw_data() &&
                           other->dtype() == tensor.dtype() && other->shape() == tensor.shape() &&
                           other->strides() == tensor.strides() && other->device() == tensor.device();
      is_same ? index = known : known = index;
    }
    if (index == tensors_.size()) tensors_.emplace_back(std::move(array.tensor));
    out_.put_count(index - 1);
  }

  void write_state(nb::handle object, const Kind& kind, Seen* seen, Depth depth) {
    if (kind.is_pickle) return write_pickled(object);
    const nb::object state = nb::steal(PyObject_CallOneArg(kind.codec.to_state().ptr(), object.ptr()));
    if (!state) {
      nb::python_error error;
      message_of(error);
      throw Unfit{string_of(values_function<"why_not_sent">()(object, error.value()))};
    }
    if (nb::len(kind.codec.tag()) == 0) return write_object(state, seen, depth);
    if (!kind.codec.shell().is_none()) open(seen);
    put(Step::tagged, kind.group);
    try {
      write(state.ptr(), 1, depth);
    } catch (Unfit& unfit) {
      if (PyList_CheckExact(state.ptr())) unfit.leave_state();
      throw;
    }
  }

  void write_pickled(nb::handle object) {
    if (pickling_ == Pickling::each) values_function<"pickle_leaves">()(nb::make_tuple(object));
    if (!pickled_) pickled_ = nb::list();
    put(Step::pickled, nb::len(pickled_));
    if (PyList_Append(pickled_.ptr(), object.ptr()) != 0) throw nb::python_error();
  }

  void write_pickle() {
    if (!pickled_) return out_.put_count(0);
    const bool is_first = pickling_ == Pickling::together;
    nb::object bytes;
    try {
      bytes = or_unfit([&] {
        return is_first && conversion_.as_torch ? values_function<"pickle_leaves_as_torch">()(pickled_, mutables())
                                                : values_function<"pickle_leaves">()(pickled_);
      });
    } catch (const Unfit&) {
      if (is_first) throw Restart{Pickling::each};
      throw;
    }
    if (bytes.is_none()) throw Restart{Pickling::whole};
    out_.put_text({PyBytes_AS_STRING(bytes.ptr()), nb::len(bytes)});
  }

  /// Those of the data to which something else refers.
  nb::list mutables() const {
    nb::list objects;
    for (const auto& [raw, seen] : seen_) {
      if (seen.is_mutable) objects.append(seen.object);
    }
    return objects;
  }

  const Conversion& conversion_;
  Streams& streams_;
  ByteWriter& out_;
  const Pickling pickling_;
  packed::Header header_{};
  List tensors_;
  std::pmr::monotonic_buffer_resource arena_;
  NameGroups names_{arena_};
  std::pmr::unordered_map<PyObject*, Seen> seen_{&arena_};
  std::pmr::unordered_map<PyTypeObject*, Kind> kinds_{&arena_};
  std::pmr::unordered_map<const void*, std::size_t> views_{&arena_};  // the last tensor at each address
  std::vector<nb::object> types_;                                     // of kinds_
  std::vector<nb::object> held_;                                      // the keys and values of the open dicts
  std::vector<PyObject*> keys_;
  nb::object pickled_;
  int recurrences_ = 0;  // while there is one, even an object with one owner is met again
};

}  // namespace

Streams::~Streams() {
  if (!buffers_.empty()) keep_buffer(std::move(buffers_[0]));
}

void Streams::add(nb::handle object, const Conversion& conversion) {
  const CollectorPause pause;
  ByteWriter& out = buffers_.emplace_back(take_buffer());
  const auto write = [&](Pickling pickling) {
    dicts.push_back(StreamWriter(conversion, *this, out, pickling).run(object));
  };
  try {
    try {
      write(Pickling::together);
    } catch (const Restart& restart) {
      write(restart.pickling);
    }
  } catch (const std::bad_alloc&) {
    throw Unfit{"cannot be converted: out of memory"};
  }
}

}  // namespace dictcomm::python
