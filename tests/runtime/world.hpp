// Every rank runs every test of the program, on one communicator.
#pragma once
#include <functional>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <dictcomm/dictcomm.hpp>

#include "tests/support/checks.hpp"
#include "tests/support/elements.hpp"

namespace dictcomm::test {

using Ranks = std::vector<int>;

Communicator& world();
inline int rank() { return world().rank(); }
inline int size() { return world().size(); }
inline int last_rank() { return size() - 1; }
inline bool is_last() { return rank() == last_rank(); }
/// first, first + 1, ... up to the last rank.
Ranks ranks_from(int first);

/// This rank's dict among `dicts`. Ranks past the end hold an empty one.
Dict mine(const std::vector<Dict>& dicts);

/// Collective: `call` throws the same recoverable error on every rank, and the next call works.
testing::AssertionResult all_fail(const std::function<void()>& call, Errc code, const Ranks& at_fault,
                                  const std::vector<std::string>& words);

}  // namespace dictcomm::test

/// EXPECT_ALL_FAIL(expression, code, ranks at fault, words of the message...)
#define EXPECT_ALL_FAIL(expression, code, at_fault, ...) \
  EXPECT_TRUE(::dictcomm::test::all_fail([&] { (void)(expression); }, code, at_fault, {__VA_ARGS__}))

#define NEEDS_RANKS(count) \
  if (::dictcomm::test::size() < (count)) GTEST_SKIP() << "needs " << (count) << " ranks"
