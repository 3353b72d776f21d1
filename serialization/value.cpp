#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include <dictcomm/value.hpp>

#include "base/element.hpp"
#include "serialization/describe.hpp"
#include "serialization/object.hpp"
#include "serialization/stack.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm {

namespace {

using detail::misread;
using detail::ValueAccess;
using Kind = Value::Kind;

/// The number in a boolean, an integer, a real or a one-element tensor, if `accept` takes its dtype.
detail::Scalar read_number(const Value& outer, std::string_view wanted, bool (*accept)(DType)) {
  const Value& value = detail::bare(outer);
  if (value.kind() == Kind::tensor) {
    const auto& tensor = value.as<Tensor>();
    if (tensor.numel() != 1 || !accept(tensor.dtype())) misread(outer, wanted);
    return detail::read_scalar(tensor.dtype(), detail::readable(tensor).raw_data());
  }
  if (!detail::is_scalar(value)) misread(outer, wanted);
  const DType dtype = detail::scalar_dtype(value.kind());
  if (!accept(dtype)) misread(outer, wanted);
  return detail::read_scalar(dtype, &ValueAccess::bits(value));
}

bool equal_tensors(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  return a.numel() == 0 ||
         std::memcmp(detail::readable(a).raw_data(), detail::readable(b).raw_data(), a.byte_size()) == 0;
}

void move_containers_out(Value& value, List& out) {
  const auto take = [&out](Value& child) {
    if (child.kind() >= Kind::list) out.push_back(std::move(child));
  };
  if (value.kind() == Kind::tagged) {
    take(const_cast<Value&>(value.untagged()));
  } else if (value.kind() == Kind::list) {
    std::ranges::for_each(value.as<List>(), take);
  } else {
    for (Dict::Entry& entry : value.as<Dict>()) take(entry.value);
  }
}

/// Destroys all containers inside one, in a loop.
void flatten(Value& container) {
  List rest;
  move_containers_out(container, rest);
  while (!rest.empty()) {
    Value next = std::move(rest.back());
    rest.pop_back();
    move_containers_out(next, rest);
  }
}

}  // namespace

Bytes Value::text_bytes(std::string_view text) {
  const detail::ByteView bytes = detail::bytes_of(text);
  return {bytes.begin(), bytes.end()};
}

Value Value::tagged(std::string_view name, Value value) {
  Value result;
  result.tagged_ = new Tagged{std::string(name), std::move(value)};
  result.kind_ = Kind::tagged;
  return result;
}

// clang-format off
void Value::copy_from(const Value& other) {
  if (kind_ >= Kind::list) detail::check_stack();
  switch (kind_) {
    case Kind::tensor: new (&tensor_) Tensor(other.tensor_); break;
    case Kind::list: new (&list_) List(other.list_); break;
    case Kind::dict: new (&dict_) Dict(other.dict_); break;
    case Kind::tagged: tagged_ = new Tagged(*other.tagged_); break;
    default: new (&bytes_) Bytes(other.bytes_);
  }
}

void Value::move_from(Value& other) noexcept {
  switch (kind_) {
    case Kind::tensor: new (&tensor_) Tensor(std::move(other.tensor_)); break;
    case Kind::list: new (&list_) List(std::move(other.list_)); break;
    case Kind::dict: new (&dict_) Dict(std::move(other.dict_)); break;
    case Kind::tagged: tagged_ = other.tagged_; break;
    default: new (&bytes_) Bytes(std::move(other.bytes_));
  }
  other.kind_ = Kind::null;  // what was moved from owns nothing, and needs no destructor
}

void Value::destroy() noexcept {
  if (kind_ >= Kind::list && detail::is_stack_low()) flatten(*this);
  switch (kind_) {
    case Kind::tensor: std::destroy_at(&tensor_); break;
    case Kind::list: std::destroy_at(&list_); break;
    case Kind::dict: std::destroy_at(&dict_); break;
    case Kind::tagged: delete tagged_; break;
    default: std::destroy_at(&bytes_);
  }
}
// clang-format on

std::string_view Value::tag() const { return kind_ == Kind::tagged ? std::string_view(tagged_->name) : ""; }

const Value& Value::untagged() const { return kind_ == Kind::tagged ? tagged_->value : *this; }

bool Value::is_object() const { return tag().starts_with(detail::kObjectTag) && untagged().kind_ == Kind::bytes; }

const Value& Value::expect(Kind kind) const {
  const Value& value = detail::bare(*this);
  if (value.kind_ != kind) misread(*this, detail::name(kind));
  return value;
}

bool Value::read_boolean() const {
  return read_number(*this, "bool", [](DType dtype) { return dtype == DType::boolean; }).exact != 0;
}

std::uint64_t Value::read_integer(DType must_fit) const {
  const detail::Int128 number = read_number(*this, "an integer", detail::is_integral).exact;
  if (!detail::fits(must_fit, number)) {
    throw Error(Errc::invalid_argument, fmt::format("{} does not fit {}", number, name(must_fit)));
  }
  return static_cast<std::uint64_t>(number);
}

double Value::read_real() const {
  return read_number(*this, "a real number", [](DType dtype) { return !detail::is_complex(dtype); }).real;
}

std::string_view Value::read_text() const { return detail::text_of(expect(Kind::string).bytes_); }

Value& Value::operator[](const Key& key) {
  if (is_null()) *this = Dict();
  return as<Dict>()[key];
}

bool operator==(const Value& a, const Value& b) {
  if (a.kind() != b.kind()) return false;
  if (a.kind() >= Kind::list) detail::check_stack();
  // clang-format off
  switch (a.kind()) {
    case Kind::null: return true;
    case Kind::string:
    case Kind::bytes: return detail::text_of(ValueAccess::bytes(a)) == detail::text_of(ValueAccess::bytes(b));
    case Kind::tensor: return equal_tensors(a.as<Tensor>(), b.as<Tensor>());
    case Kind::list: return a.as<List>() == b.as<List>();
    case Kind::dict: return a.as<Dict>() == b.as<Dict>();
    case Kind::tagged: return a.tag() == b.tag() && a.untagged() == b.untagged();
    default: return ValueAccess::bits(a) == ValueAccess::bits(b);
  }
  // clang-format on
}

}  // namespace dictcomm
