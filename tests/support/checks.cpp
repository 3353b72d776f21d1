#include "tests/support/checks.hpp"

#include <bit>
#include <cstring>
#include <sstream>

#include "tests/support/elements.hpp"

namespace dictcomm::test {
namespace {

// Each `difference` is empty for identical values.
using Difference = std::string;

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.precision(20);
  (out << ... << parts);
  return out.str();
}

Difference unless(bool same, const Value& actual, const Value& expected) {
  if (same) return "";
  return text(" is ", actual, " (kind ", static_cast<int>(actual.kind()), "), not ", expected, " (kind ",
              static_cast<int>(expected.kind()), ")");
}

Difference difference(const Value& actual, const Value& expected);

Difference difference(const Tensor& actual, const Tensor& expected) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) return unless(false, actual, expected);
  const std::size_t count = component_count(actual), bytes = format_of(actual.dtype()).bytes;
  if (count == 0) return "";
  if (actual.is_contiguous() && expected.is_contiguous() &&
      std::memcmp(actual.raw_data(), expected.raw_data(), count * bytes) == 0) {
    return "";
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (std::memcmp(component_address(actual, i), component_address(expected, i), bytes) == 0) continue;
    return text(", component ", i, " of ", Value(actual), ", has the bits of ", component(actual, i), ", not of ",
                component(expected, i));
  }
  return "";
}

Difference difference(const List& actual, const List& expected) {
  if (actual.size() != expected.size()) return unless(false, actual, expected);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (const Difference inner = difference(actual[i], expected[i]); !inner.empty()) return text("[", i, "]", inner);
  }
  return "";
}

Difference difference(const Dict& actual, const Dict& expected) {
  if (actual.size() != expected.size()) return unless(false, actual, expected);
  auto wanted = expected.begin();
  for (const auto& [key, value] : actual) {
    if (key != wanted->key) return text(" has the key ", key, " where ", wanted->key, " belongs");
    if (const Difference inner = difference(value, wanted->value); !inner.empty()) return text("[", key, "]", inner);
    ++wanted;
  }
  return "";
}

Difference difference(const Value& actual, const Value& expected) {
  if (actual.kind() != expected.kind()) return unless(false, actual, expected);
  switch (actual.kind()) {
    case Value::Kind::null:
      return "";
    case Value::Kind::boolean:
      return unless(actual.as<bool>() == expected.as<bool>(), actual, expected);
    case Value::Kind::integer:
      return unless(actual.as<std::int64_t>() == expected.as<std::int64_t>(), actual, expected);
    case Value::Kind::real: {
      const double a = actual.as<double>(), b = expected.as<double>();
      if (std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b)) return "";
      return text(" has the bits of ", a, ", not of ", b);
    }
    case Value::Kind::string:
      return unless(actual.as<std::string>() == expected.as<std::string>(), actual, expected);
    case Value::Kind::bytes:
      return unless(actual.as<Bytes>() == expected.as<Bytes>(), actual, expected);
    case Value::Kind::tensor:
      return difference(actual.as<Tensor>(), expected.as<Tensor>());
    case Value::Kind::list:
      return difference(actual.as<List>(), expected.as<List>());
    case Value::Kind::dict:
      return difference(actual.as<Dict>(), expected.as<Dict>());
    case Value::Kind::tagged:
      if (actual.tag() != expected.tag()) return text(" has the tag ", actual.tag(), ", not ", expected.tag());
      return difference(actual.untagged(), expected.untagged());
  }
  return " is of an unknown kind";
}

}  // namespace

testing::AssertionResult identical(const Value& actual, const Value& expected) {
  const Difference found = difference(actual, expected);
  return found.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << "the value" << found;
}

std::optional<Error> error_from(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

testing::AssertionResult is_error(const std::optional<Error>& error, Errc code, const std::vector<std::string>& words) {
  if (!error) return testing::AssertionFailure() << "expected " << name(code) << ", but nothing was thrown";
  const std::string message = error->what();
  if (error->code() != code) {
    return testing::AssertionFailure() << "expected " << name(code) << ", got " << name(error->code()) << ": "
                                       << message;
  }
  for (const std::string& word : words) {
    if (message.find(word) == std::string::npos)
      return testing::AssertionFailure() << word << " is not in: " << message;
  }
  return testing::AssertionSuccess();
}

}  // namespace dictcomm::test
