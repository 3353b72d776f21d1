#include "tests/runtime/world.hpp"

namespace dictcomm::test {
namespace {

TEST(Join, ARankThatHasRunOutOfDataLeavesTheMeansToTheOthers) {
  NEEDS_RANKS(2);
  std::vector<double> means;
  std::vector<int> counts;
  for (int step = 0; step < (rank() == 0 ? 3 : rank() == 1 ? 2 : 0); ++step) {
    const Reduced mean =
        world().all_reduce({{"loss", rank() == 0 ? 1.0 : 3.0}}, {.op = Op::mean, .label = std::to_string(step)});
    means.push_back(mean.values.at("loss").as<double>());
    counts.push_back(mean.count("loss"));
  }
  world().join();
  if (rank() != 0) return;
  EXPECT_EQ(means, (std::vector{2.0, 2.0, 1.0}));
  EXPECT_EQ(counts, (std::vector{2, 2, 1}));
}

TEST(Join, WithNothingToFollowIsABarrier) {
  const std::uint64_t before = world().stats().calls;
  world().join();
  EXPECT_EQ(world().stats().calls, before + 1);
}

TEST(Join, HasNoWeightAndIsExemptFromMissing) {
  NEEDS_RANKS(2);
  if (rank() == 0) return world().join();
  const double active = size() - 1;
  Dict dict{{"all", 4.0}, {"t", tensor_of(DType::f32, {3}, {4})}};
  EXPECT_IDENTICAL(world().all_reduce(dict, {.op = Op::mean, .missing = Missing::error}).values, dict);
  EXPECT_IDENTICAL(world().all_reduce(dict, {.op = Op::min, .missing = Missing::zero}).values, dict);
  if (is_last()) dict["one"] = 8 * active;
  const Reduced mean = world().all_reduce(dict, {.op = Op::mean, .weight = 2, .missing = Missing::zero});
  EXPECT_IDENTICAL(mean.values.at("one"), 8.0);
  EXPECT_EQ(mean.weight("one"), 2 * active);

  for (const int count : {3, 70'001}) {
    Dict grads{{"w", tensor_of(DType::f32, {count}, {2})}};
    EXPECT_EQ(world().all_reduce_in_place(grads).count("w"), active);
    EXPECT_EQ(grads.at("w"), tensor_of(DType::f32, {count}, {2 * active}));
  }
  world().join();
}

TEST(Join, FollowsGathersBroadcastsAndAsyncCalls) {
  NEEDS_RANKS(2);
  if (is_last()) return world().join();
  Dict dict{{"t", tensor_of(DType::i32, {40'000}, {Exact(rank())})}};
  const std::vector<Dict> all = world().all_gather_async(dict).get();
  EXPECT_EQ(all.at(rank()), dict);
  EXPECT_TRUE(all.at(last_rank()).empty());
  EXPECT_EQ(std::ssize(world().gather(dict, 0)), rank() == 0 ? size() : 0);
  EXPECT_EQ(world().broadcast(dict, 0), all[0]);
  world().broadcast_in_place(dict, 0);
  EXPECT_EQ(dict, all[0]);
  EXPECT_EQ(std::ssize(world().agree(dict).holders("t")), size() - 1);
  world().barrier();
  world().join();
}

TEST(Join, ACallThatNeedsSomethingFromAJoinedRankIsAMismatch) {
  NEEDS_RANKS(2);
  const std::function<void()> calls[] = {[] { world().split(0); }, [] { (void)world().all_gather_object(1); },
                                         [] { (void)world().gather({}, last_rank()); },
                                         [] { (void)world().broadcast({}, last_rank()); }};
  for (const auto& call : calls)
    EXPECT_ALL_FAIL(is_last() ? world().join() : call(), Errc::call_mismatch, Ranks{last_rank()}, "join", "has joined");
  EXPECT_ALL_FAIL(world().join({.label = is_last() ? "a" : "b"}), Errc::call_mismatch, Ranks{last_rank()},
                  R"(join "a")");
}

TEST(Join, SharesTheErrorsOfTheCallsThatItFollowsButNotTheBlame) {
  NEEDS_RANKS(4);
  const auto unless_joined = [](const std::function<void()>& call) { rank() == 0 ? world().join() : call(); };
  const Dict dict = is_last() ? Dict{} : Dict{{"acc", 1.0}};
  EXPECT_ALL_FAIL(unless_joined([&] { (void)world().all_reduce(dict, {.missing = Missing::error}); }),
                  Errc::missing_key, Ranks{last_rank()}, "acc");
  EXPECT_ALL_FAIL(unless_joined([] { (void)world().broadcast({}, size()); }), Errc::invalid_argument, ranks_from(1),
                  "root");
  EXPECT_ALL_FAIL(unless_joined([] { world().barrier({.label = is_last() ? "a" : "b"}); }), Errc::call_mismatch,
                  Ranks{last_rank()}, R"("a")");
}

}  // namespace
}  // namespace dictcomm::test
