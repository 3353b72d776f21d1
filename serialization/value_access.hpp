#pragma once
// What the library needs of a Value beyond its public face.
#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include <dictcomm/detail/byte_stream.hpp>
#include <dictcomm/value.hpp>

#include "serialization/stack.hpp"

struct dictcomm::Value::Tagged {
  std::string name;
  Value value;
};

namespace dictcomm::detail {

struct ValueAccess {
  /// Of a boolean, an integer or a real.
  static const std::int64_t& bits(const Value& value) { return value.bits_; }

  /// Of a string or bytes.
  static ByteView bytes(const Value& value) { return value.bytes_; }
  static bool is_object(const Value& value) { return value.is_object(); }

  // Of a tagged value.
  static const Value& untagged(const Value& value) { return value.tagged_->value; }
  static bool has_tag(const Value& value, const std::string& name) {
    const std::string& own = value.tagged_->name;
    const std::size_t size = name.size();
    if (own.size() != size || size < 4 || size > 8) return own == name;
    // Most are this short, and two words that overlap save a call of memcmp.
    return std::memcmp(own.data(), name.data(), 4) == 0 && std::memcmp(&own[size - 4], &name[size - 4], 4) == 0;
  }
};

/// A boolean, an integer or a real, with no tag.
inline bool is_scalar(const Value& value) {
  return value.kind() >= Value::Kind::boolean && value.kind() <= Value::Kind::real;
}

/// The dtype that a scalar's bits have.
inline DType scalar_dtype(Value::Kind kind) {
  return kind == Value::Kind::real ? DType::f64 : kind == Value::Kind::integer ? DType::i64 : DType::boolean;
}

/// What lies beneath all tags.
inline const Value& bare(const Value& value) {
  const Value* inner = &value;
  while (inner->kind() == Value::Kind::tagged) inner = &ValueAccess::untagged(*inner);
  return *inner;
}

/// Whether `test(tensor)` holds for some tensor in a Value or a Dict. It stops at the first.
template <class Container, class Test>
bool any_tensor(const Container& container, const Test& test) {
  if constexpr (std::same_as<Container, Dict>) {
    return std::ranges::any_of(container, [&](const Dict::Entry& entry) { return any_tensor(entry.value, test); });
  } else {
    const Value& value = bare(container);
    if (value.kind() == Value::Kind::tensor) return test(value.as<Tensor>());
    if (value.kind() >= Value::Kind::list) check_stack();
    if (value.kind() == Value::Kind::dict) return any_tensor(value.as<Dict>(), test);
    return value.kind() == Value::Kind::list &&
           std::ranges::any_of(value.as<List>(), [&](const Value& item) { return any_tensor(item, test); });
  }
}

}  // namespace dictcomm::detail
