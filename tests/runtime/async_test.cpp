#include "tests/runtime/world.hpp"

namespace dictcomm::test {
namespace {

TEST(Async, CallsRunInTheOrderSubmittedWithTheBlockingOnes) {
  Dict grads{{"w", tensor_of(DType::f32, {50'000}, {1})}};
  std::vector<Future<Reduced>> sums;
  sums.reserve(20);
  for (int step = 0; step < 20; ++step)
    sums.push_back(world().all_reduce_async({{"n", step}}, {.label = std::to_string(step)}));
  Future<Contributions> first = world().all_reduce_in_place_async(grads);
  Future<std::vector<Dict>> all = world().all_gather_async({{"rank", rank()}});
  world().all_reduce_in_place(grads);

  EXPECT_TRUE(first.ready() && all.ready());
  EXPECT_EQ(grads.at("w"), tensor_of(DType::f32, {50'000}, {Exact(size() * size())}));
  EXPECT_EQ(first.get().count("w"), size());
  EXPECT_IDENTICAL(all.get().at(last_rank()), Dict{{"rank", last_rank()}});
  for (int step = 19; step >= 0; --step) EXPECT_IDENTICAL(sums[step].get().values, Dict{{"n", step * size()}});
  EXPECT_ERROR(all.get(), Errc::invalid_argument, "has been taken");
}

TEST(Async, MeetsTheBlockingCallOfAnotherRank) {
  const Dict one{{"n", 1}};
  EXPECT_IDENTICAL(is_last() ? world().all_reduce(one).values : world().all_reduce_async(one).get().values,
                   Dict{{"n", size()}});
}

TEST(Async, AnErrorComesFromItsOwnFutureAndLaterCallsWork) {
  NEEDS_RANKS(2);
  Future<Reduced> bad = world().all_reduce_async({{"h", tensor_of(DType::f32, {is_last() ? 3 : 2}, {1})}});
  Future<Reduced> skipped = world().all_reduce_async({}, {.label = is_last() ? "step/6" : "step/5"});
  Future<Reduced> good = world().all_reduce_async({{"n", 1}});
  EXPECT_IDENTICAL(good.get().values, Dict{{"n", size()}});
  EXPECT_ALL_FAIL(bad.get(), Errc::schema_mismatch, Ranks{last_rank()}, "f32[3]", "async_test.cpp");
  EXPECT_ALL_FAIL(skipped.get(), Errc::call_mismatch, Ranks{last_rank()}, "step/5", "step/6");
}

TEST(Async, DroppingOrReplacingAFutureWaitsForIt) {
  Dict dict{{"w", tensor_of(DType::i64, {50'000}, {1})}};
  Dict other{{"n", 1}};
  {
    Future<Contributions> future = world().all_reduce_in_place_async(dict);
    future = world().all_reduce_in_place_async(other);
    EXPECT_EQ(dict.at("w"), tensor_of(DType::i64, {50'000}, {Exact(size())}));
  }
  EXPECT_IDENTICAL(other, Dict{{"n", size()}});
}

}  // namespace
}  // namespace dictcomm::test
