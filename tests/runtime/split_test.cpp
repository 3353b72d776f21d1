#include "tests/runtime/world.hpp"

namespace dictcomm::test {
namespace {

TEST(Split, GroupsKeepTheirOrderAndMakeTheirOwnCalls) {
  // Odd and even ranks, and the last one alone.
  const auto color_of = [](int member) { return member == last_rank() ? -7 : member % 2; };
  Ranks members;
  for (const int other : ranks_from(0)) {
    if (color_of(other) == color_of(rank())) members.push_back(other);
  }
  Communicator group = world().split(color_of(rank()));
  EXPECT_EQ(group.size(), std::ssize(members));
  EXPECT_EQ(members.at(group.rank()), rank());
  for (int call = 0; call <= rank() % 2; ++call) EXPECT_EQ(group.all_gather_object(rank()), members);
  EXPECT_IDENTICAL(world().all_reduce(1), size());

  if (group.size() > 1 && rank() % 2 == 0) {
    const auto error = error_from([&] { group.barrier({.label = group.rank() == group.size() - 1 ? "a" : "b"}); });
    EXPECT_TRUE(is_error(error, Errc::call_mismatch));
    EXPECT_EQ(error->ranks(), Ranks{group.size() - 1});
  }
  Communicator pair = group.split(group.rank() / 2);
  const int first = group.rank() / 2 * 2;
  EXPECT_EQ(pair.all_gather_object(rank()),
            Ranks(members.begin() + first, members.begin() + std::min(first + 2, group.size())));
}

TEST(Split, MustBeCalledByAll) {
  NEEDS_RANKS(2);
  EXPECT_ALL_FAIL(is_last() ? (void)world().split(0) : world().barrier(), Errc::call_mismatch, Ranks{last_rank()},
                  "split");
}

}  // namespace
}  // namespace dictcomm::test
