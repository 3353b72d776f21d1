#pragma once
#include <functional>
#include <string_view>

#include <gtest/gtest.h>
#include <dictcomm/error.hpp>

inline testing::AssertionResult is_refused(const std::function<void()>& action, std::string_view words) {
  try {
    action();
  } catch (const dictcomm::Error& error) {
    const bool has_words = std::string_view(error.what()).find(words) != std::string_view::npos;
    return testing::AssertionResult(has_words && error.code() == dictcomm::Errc::invalid_argument) << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// The expression throws `invalid_argument` with these words in its message.
#define EXPECT_REFUSED(expression, words) EXPECT_TRUE(is_refused([&] { (void)(expression); }, words))
