#pragma once
// Dict and Value, which contain each other.
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <iterator>
#include <new>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <dictcomm/bytes.hpp>
#include <dictcomm/detail/byte_stream.hpp>
#include <dictcomm/detail/concepts.hpp>
#include <dictcomm/detail/object_bytes.hpp>
#include <dictcomm/export.hpp>
#include <dictcomm/key.hpp>
#include <dictcomm/tensor.hpp>

namespace dictcomm {

class Value;
/// Compilers disagree on whether `List{List{1, 2}}` nests: write `List{Value(List{1, 2})}`.
using List = std::vector<Value>;

namespace detail {
struct DictNode;
class DictStorage;
struct ValueAccess;
/// Throws `invalid_argument` unless the value is an object of this type, and `corrupt_data` if it is damaged.
DICTCOMM_API ObjectBytes object_bytes(const Value& value, ObjectType type);
template <class T>
T load_object(const Value& value);  // in object.hpp
}  // namespace detail

/// Maps keys to values and keeps insertion order, which == ignores. A reference to a value stays valid until that
/// key is erased or the dict is assigned to or destroyed. Copies share their tensors' storage and nothing else.
class DICTCOMM_API Dict {
 public:
  struct Entry;

  template <class E>
  class Iterator {
   public:
    using iterator_category = std::forward_iterator_tag;
    using value_type = Entry;
    using difference_type = std::ptrdiff_t;
    using pointer = E*;
    using reference = E&;

    Iterator() = default;
    explicit Iterator(detail::DictNode* node) : node_(node) {}
    E& operator*() const;
    E* operator->() const { return &**this; }
    Iterator& operator++();
    Iterator operator++(int) { return std::exchange(*this, std::next(*this)); }
    bool operator==(const Iterator&) const = default;

   private:
    detail::DictNode* node_ = nullptr;
  };

  Dict() = default;
  /// Throws `invalid_argument` if a key is given twice.
  Dict(std::initializer_list<Entry> entries);
  Dict(const Dict& other);
  Dict(Dict&& other) noexcept : storage_(std::exchange(other.storage_, nullptr)) {}
  Dict& operator=(Dict other) noexcept {
    std::swap(storage_, other.storage_);
    return *this;
  }
  ~Dict() {
    if (storage_ != nullptr) destroy();
  }

  /// Adds a null value if the key is new.
  Value& operator[](const Key& key);
  /// Throws `missing_key`.
  Value& at(const Key& key);
  const Value& at(const Key& key) const;
  /// Null if the key is not there.
  Value* find(const Key& key);
  const Value* find(const Key& key) const;
  bool contains(const Key& key) const { return find(key) != nullptr; }
  bool erase(const Key& key);
  std::size_t size() const;
  bool empty() const { return size() == 0; }

  Iterator<Entry> begin() { return Iterator<Entry>(first()); }
  Iterator<Entry> end() { return {}; }
  Iterator<const Entry> begin() const { return Iterator<const Entry>(first()); }
  Iterator<const Entry> end() const { return {}; }

 private:
  friend class detail::DictStorage;
  detail::DictNode* first() const;
  void destroy() noexcept;

  detail::DictStorage* storage_ = nullptr;
};

/// One value of a dict. Reading it as what it is not throws `invalid_argument`.
class DICTCOMM_API Value {
 public:
  /// Frames store these numbers.
  enum class Kind { null, boolean, integer, real, string, bytes, tensor, list, dict, tagged };

  Value() : bits_(0) {}
  template <std::same_as<std::nullptr_t> T>
  Value(T /*null*/) : Value() {}
  template <std::same_as<bool> T>
  Value(T boolean) : kind_(Kind::boolean), bits_(boolean ? 1 : 0) {}
  /// Kept as an int64 or a double. Throws `invalid_argument` above INT64_MAX.
  template <detail::Number T>
  Value(T number) : kind_(std::integral<T> ? Kind::integer : Kind::real) {
    if constexpr (std::integral<T>) {
      bits_ = detail::checked_int64(number);
    } else {
      bits_ = std::bit_cast<std::int64_t>(static_cast<double>(number));
    }
  }
  template <detail::Text T>
  Value(const T& text) : kind_(Kind::string), bytes_(text_bytes(detail::checked_text(text))) {}
  template <class T>
  requires detail::OneOf<std::remove_cvref_t<T>, Bytes, Tensor, List, Dict> Value(T&& container)
      : kind_(kind_of<std::remove_cvref_t<T>>()) {
    new (&member<std::remove_cvref_t<T>>()) std::remove_cvref_t<T>(std::forward<T>(container));
  }

  /// A value with a type name, by which a language binding can tell a tuple from a list.
  static Value tagged(std::string_view name, Value value);
  /// Any Cereal type, serialized now into bytes tagged with its type. as<T>() checks the tag and loads a copy.
  template <class T>
  static Value object(const T& object);

  Value(const Value& other) : kind_(other.kind_) {
    if (is_plain()) {
      bits_ = other.bits_;
    } else {
      copy_from(other);
    }
  }
  Value(Value&& other) noexcept { take(other); }
  Value& operator=(Value other) noexcept {
    if (!is_plain()) destroy();
    take(other);
    return *this;
  }
  ~Value() {
    if (!is_plain()) destroy();
  }

  Kind kind() const { return kind_; }
  bool is_null() const { return kind_ == Kind::null; }
  /// The outermost tag's name; empty if there is none.
  std::string_view tag() const;
  /// What the outermost tag wraps, or this value if there is none.
  const Value& untagged() const;

  /// Containers come back by reference. Every as<T>() looks through tags.
  template <class T>
  requires detail::OneOf<T, Dict, List, Bytes, Tensor> T& as() & {
    return const_cast<T&>(std::as_const(*this).template as<T>());
  }
  template <class T>
  requires detail::OneOf<T, Dict, List, Bytes, Tensor>
  const T& as() const& { return const_cast<Value&>(kind_ == kind_of<T>() ? *this : expect(kind_of<T>())).member<T>(); }
  template <class T>
  requires detail::OneOf<T, Dict, List, Bytes, Tensor> T as() && {
    return std::move(this->template as<T>());
  }

  /// A bool, a number, a std::string or string_view, or the type given to object().
  /// Numbers also read one-element tensors; a floating-point T also reads an integer.
  template <class T>
  requires(!detail::OneOf<T, Dict, List, Bytes, Tensor>) T as()
  const& {
    if constexpr (std::same_as<T, std::string_view>) {
      return read_text();
    } else if constexpr (!detail::Number<T> && !detail::OneOf<T, bool, std::string>) {
      return detail::load_object<T>(*this);
    } else if (kind_ == Kind::tagged && is_object()) {  // read here, so that plain values need no Cereal
      const detail::ObjectBytes object = detail::object_bytes(*this, detail::object_type<T>());
      detail::ByteReader reader(object.bytes);
      if constexpr (std::same_as<T, std::string>) {
        return T(detail::text_of(reader.take(object.is_version_1 ? reader.get_count() : reader.get<std::uint64_t>())));
      } else if constexpr (std::same_as<T, bool>) {
        return reader.get_enum(true);
      } else {
        return reader.get<T>();
      }
    } else if constexpr (std::same_as<T, std::string>) {
      return std::string(read_text());
    } else if constexpr (std::same_as<T, bool>) {
      return read_boolean();
    } else if constexpr (std::integral<T>) {
      return static_cast<T>(read_integer(detail::dtype_of<T>()));
    } else {
      return static_cast<T>(kind_ == Kind::real ? std::bit_cast<double>(bits_) : read_real());
    }
  }

  /// Loads what was given to object() into an object of the caller's, for a type with no default constructor.
  template <class T>
  void load_into(T& object) const;

  /// Indexes a dict; a null value becomes one first.
  Value& operator[](const Key& key);
  const Value& at(const Key& key) const { return as<Dict>().at(key); }

 private:
  friend struct detail::ValueAccess;
  struct Tagged;

  template <class T>
  static constexpr Kind kind_of() {
    if constexpr (std::same_as<T, Bytes>) return Kind::bytes;
    if constexpr (std::same_as<T, Tensor>) return Kind::tensor;
    return std::same_as<T, List> ? Kind::list : Kind::dict;
  }
  template <class T>
  T& member() {
    if constexpr (std::same_as<T, Bytes>) return bytes_;
    if constexpr (std::same_as<T, Tensor>) return tensor_;
    if constexpr (std::same_as<T, List>) return list_;
    if constexpr (std::same_as<T, Dict>) return dict_;
  }
  bool is_plain() const { return kind_ <= Kind::real; }
  void take(Value& other) noexcept {
    kind_ = other.kind_;
    if (is_plain()) {
      bits_ = other.bits_;
    } else {
      move_from(other);
    }
  }
  static Bytes text_bytes(std::string_view text);
  void copy_from(const Value& other);
  void move_from(Value& other) noexcept;
  void destroy() noexcept;
  const Value& expect(Kind kind) const;
  bool is_object() const;
  bool read_boolean() const;
  std::uint64_t read_integer(DType must_fit) const;  // two's complement
  double read_real() const;
  std::string_view read_text() const;

  Kind kind_ = Kind::null;
  union {
    std::int64_t bits_;  // null, boolean, integer and real
    Bytes bytes_;        // string too
    Tensor tensor_;
    List list_;
    Dict dict_;
    Tagged* tagged_;
  };
};

struct Dict::Entry {
  const Key key;
  Value value;
};

struct detail::DictNode {
  Dict::Entry entry;
  DictNode* next;
  DictNode* previous;
};

template <class E>
E& Dict::Iterator<E>::operator*() const {
  return node_->entry;
}

template <class E>
Dict::Iterator<E>& Dict::Iterator<E>::operator++() {
  node_ = node_->next;
  return *this;
}

/// The same kind, types, shapes and bits: 1 and 1.0 differ, as do 0.0 and -0.0, and a NaN equals its copy.
DICTCOMM_API bool operator==(const Value& a, const Value& b);
DICTCOMM_API bool operator==(const Dict& a, const Dict& b);
DICTCOMM_API std::ostream& operator<<(std::ostream& out, const Value& value);
DICTCOMM_API std::ostream& operator<<(std::ostream& out, const Dict& dict);

}  // namespace dictcomm
