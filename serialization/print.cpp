// operator<< for people to read: long tensors and bytes are cut short.
#include <fmt/format.h>

#include <ostream>

#include "base/element.hpp"
#include "serialization/describe.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm {
namespace {

using detail::describe;

constexpr std::size_t kPrintedElements = 16;

template <class T>
std::string element_text(T element) {
  if constexpr (detail::kIsComplex<T>) {
    return fmt::format("{}{:+}i", element.re, element.im);
  } else {
    return fmt::format("{}", detail::promoted(element));
  }
}

std::ostream& print(std::ostream& out, const Tensor& tensor) {
  out << describe(tensor.dtype(), tensor.shape());
  if (!tensor.device().is_host()) return out << " on cuda:" << tensor.device().index();
  const Tensor source = detail::readable(tensor);
  out << " {";
  detail::with_element_type(tensor.dtype(), [&]<class T>(T /*zero*/) {
    for (std::size_t i = 0; i < std::min(tensor.numel(), kPrintedElements); ++i) {
      out << (i == 0 ? "" : ", ") << element_text(static_cast<const T*>(source.raw_data())[i]);
    }
  });
  return out << (tensor.numel() > kPrintedElements ? ", ...}" : "}");
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Key& key) { return out << describe(key); }

std::ostream& operator<<(std::ostream& out, const Path& path) { return out << describe(path); }

std::ostream& operator<<(std::ostream& out, const Value& value) {
  using Kind = Value::Kind;
  using detail::ValueAccess;
  detail::check_stack();
  switch (value.kind()) {
    case Kind::null:
      return out << "null";
    case Kind::boolean:
      return out << (ValueAccess::bits(value) != 0 ? "true" : "false");
    case Kind::integer:
      return out << std::to_string(ValueAccess::bits(value));
    case Kind::real: {
      const std::string text = element_text(std::bit_cast<double>(ValueAccess::bits(value)));
      return out << text << (text.find_first_of(".en") == std::string::npos ? ".0" : "");
    }
    case Kind::string:
      return out << detail::quote(detail::text_of(ValueAccess::bytes(value)));
    case Kind::bytes:
      return out << "bytes[" << std::to_string(value.as<Bytes>().size()) << ']';
    case Kind::tensor:
      return print(out, value.as<Tensor>());
    case Kind::list: {
      const char* separator = "";
      out << '[';
      for (const Value& item : value.as<List>()) out << std::exchange(separator, ", ") << item;
      return out << ']';
    }
    case Kind::dict:
      return out << value.as<Dict>();
    case Kind::tagged:
      break;
  }
  if (ValueAccess::is_object(value)) return out << describe(value);
  return out << detail::quote(value.tag()) << '(' << value.untagged() << ')';
}

std::ostream& operator<<(std::ostream& out, const Dict& dict) {
  const char* separator = "";
  out << '{';
  for (const auto& [key, value] : dict) out << std::exchange(separator, ", ") << key << ": " << value;
  return out << '}';
}

}  // namespace dictcomm
