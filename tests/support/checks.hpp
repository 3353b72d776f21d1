// Comparisons for EXPECT_TRUE that say what differs.
#pragma once
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <dictcomm/dictcomm.hpp>

namespace dictcomm::test {

/// Stricter than ==: the same kinds, tags, key order, dtypes, shapes and bits.
testing::AssertionResult identical(const Value& actual, const Value& expected);

/// The Error that `action` throws, if it throws one.
std::optional<Error> error_from(const std::function<void()>& action);

/// There is an error, with this code and with each of `words` in its message.
testing::AssertionResult is_error(const std::optional<Error>& error, Errc code,
                                  const std::vector<std::string>& words = {});

}  // namespace dictcomm::test

#define EXPECT_IDENTICAL(...) EXPECT_TRUE(::dictcomm::test::identical(__VA_ARGS__))

/// EXPECT_ERROR(expression, code, words of the message...)
#define EXPECT_ERROR(expression, code, ...) \
  EXPECT_TRUE(                              \
      ::dictcomm::test::is_error(::dictcomm::test::error_from([&] { (void)(expression); }), code, {__VA_ARGS__}))
