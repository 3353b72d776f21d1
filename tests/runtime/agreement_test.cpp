// What happens before data moves: ranks that differ in the call, run late, or ask what the others hold.
#include <algorithm>
#include <cstdlib>
#include <thread>

#include "tests/runtime/world.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

// One site for ranks that make different calls, so that only the calls can make their messages differ.
constexpr CallSite kSite{"train.cpp", 88};

TEST(World, HasTheSizeAndTransportThatWereAskedFor) {
  const char* ranks = std::getenv("DICTCOMM_TEST_RANKS");
  const char* transport = std::getenv("DICTCOMM_TEST_TRANSPORT");
  if (ranks == nullptr || transport == nullptr) GTEST_SKIP() << "ctest says what to expect";
  EXPECT_EQ(size(), std::stoi(ranks));
  EXPECT_EQ(world().local_rank(), rank());

  // A path is known once it has been used, and a large gather uses them all.
  (void)world().all_gather({{"t", Bytes(9 << 10)}});
  const std::vector<std::string> paths = world().stats().paths;
  ASSERT_EQ(std::ssize(paths), size());
  EXPECT_EQ(paths[rank()], "self");
  for (const int peer : ranks_from(0)) {
    if (peer == rank()) continue;
    const auto has = [&](const char* word) { return paths[peer].find(word) != std::string::npos; };
    EXPECT_EQ(has("sysv") || has("posix"), transport == std::string("shm")) << paths[peer];
    EXPECT_TRUE(has("tcp") || transport != std::string("tcp")) << paths[peer];
  }
}

TEST(Agreement, DifferentCallsAreNamedOnEveryRank) {
  NEEDS_RANKS(3);
  const Dict large{{"w", tensor_of(DType::f32, {3000}, {1})}};
  const auto call = [&] {
    if (rank() == 0) return (void)world().all_reduce(large, {}, kSite);
    if (rank() == 1) return (void)world().all_gather(large, {}, kSite);
    world().barrier({}, kSite);
  };
  EXPECT_ALL_FAIL(call(), Errc::call_mismatch, (size() == 3 ? Ranks{1, 2} : Ranks{0, 1}), "all_reduce", "all_gather",
                  "barrier", "rank 0", "rank 1");
}

TEST(Agreement, EveryKindOfCallDiffersFromEveryOther) {
  NEEDS_RANKS(2);
  Dict dict{{"x", 1}};
  const std::vector<std::pair<std::string, std::function<void()>>> calls{
      {"all_reduce", [&] { (void)world().all_reduce(dict, {.missing = Missing::skip}, kSite); }},
      {"all_reduce_in_place", [&] { world().all_reduce_in_place(dict, {.missing = Missing::skip}, kSite); }},
      {"all_gather", [&] { (void)world().all_gather(dict, {}, kSite); }},
      {"all_gather_object", [&] { (void)world().all_gather_object(1, {}, kSite); }},
      {"gather", [&] { (void)world().gather(dict, 0, {}, kSite); }},
      {"broadcast", [&] { (void)world().broadcast(dict, 0, {}, kSite); }},
      {"agree", [&] { world().agree(dict, {}, kSite); }},
      {"barrier", [&] { world().barrier({}, kSite); }}};
  for (auto usual = calls.begin(); usual != calls.end(); ++usual) {
    for (auto odd = calls.begin(); odd != usual; ++odd) {
      EXPECT_ALL_FAIL((is_last() ? odd : usual)->second(), Errc::call_mismatch, Ranks{last_rank()}, usual->first,
                      odd->first);
    }
  }
  EXPECT_IDENTICAL(dict, Dict{{"x", 1}});
}

TEST(Agreement, ASkippedStepShowsBothLabels) {
  NEEDS_RANKS(2);
  const std::string label = is_last() ? "step/6" : "step/5";
  const Ranks skipped{last_rank()};
  EXPECT_ALL_FAIL(world().all_reduce({{"x", 1}}, {.label = label}), Errc::call_mismatch, skipped, "step/5", "step/6");
  EXPECT_ALL_FAIL(world().all_gather({}, {.label = label}), Errc::call_mismatch, skipped, "step/5", "step/6");
  EXPECT_ALL_FAIL(world().barrier({.label = label}), Errc::call_mismatch, skipped, "step/5", "step/6");
}

TEST(Agreement, TheSmallerGroupIsAtFault) {
  NEEDS_RANKS(3);
  EXPECT_ALL_FAIL(world().barrier({.label = rank() == 0 ? "save" : "train"}), Errc::call_mismatch, Ranks{0}, "save");
}

TEST(Agreement, RootsAndPoliciesMustBeEqual) {
  NEEDS_RANKS(2);
  const Ranks odd{last_rank()};
  const Dict dict{{"x", 1}};
  EXPECT_ALL_FAIL(world().gather(dict, is_last() ? 1 : 0), Errc::call_mismatch, odd, "root");
  EXPECT_ALL_FAIL(world().broadcast(dict, is_last() ? 1 : 0), Errc::call_mismatch, odd, "root");
  EXPECT_ALL_FAIL(world().all_reduce(dict, {.missing = is_last() ? Missing::zero : Missing::skip}), Errc::call_mismatch,
                  odd, "zero");
  EXPECT_ALL_FAIL(world().all_reduce(dict, {.non_finite = is_last() ? NonFinite::error : NonFinite::propagate}),
                  Errc::call_mismatch, odd, "error");
}

TEST(Agreement, NestingPastTheLimitOnOneRankFailsAll) {
  Dict dict;
  Value* innermost = &dict["deep"];
  for (int level = 0; is_last() && level < 200; ++level) innermost = &(*innermost)["deep"];
  *innermost = 1;
  EXPECT_ALL_FAIL(world().all_gather(dict), Errc::limit_exceeded, Ranks{last_rank()}, "128");
  EXPECT_ALL_FAIL(world().all_reduce(dict), Errc::limit_exceeded, Ranks{last_rank()}, "128");
}

TEST(Agreement, AgreeTellsWhoHoldsWhat) {
  Dict dict{{"val", Dict{{"hist", Tensor::empty(DType::f32, {30, 8})}}}};
  if (is_last()) dict["name"] = "run-7";
  const Schema schema = world().agree(dict);

  const std::vector<Path> keys = schema.keys();
  ASSERT_EQ(keys.size(), 2U);
  EXPECT_TRUE(std::ranges::equal(keys[0].keys(), std::vector<Key>{"val", "hist"}));
  EXPECT_TRUE(std::ranges::equal(keys[1].keys(), std::vector<Key>{"name"}));
  EXPECT_EQ(schema.type({"val", "hist"}), "f32[30,8]");
  EXPECT_EQ(schema.holders({"val", "hist"}), ranks_from(0));
  EXPECT_EQ(schema.holders("name"), Ranks{last_rank()});
}

TEST(Agreement, NobodyLeavesABarrierBeforeTheLastArrives) {
  const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
  if (is_last()) std::this_thread::sleep_for(30ms);
  const std::int64_t arrived = now();
  world().barrier();
  const std::int64_t left = now();
  EXPECT_GE(left, world().all_reduce(arrived, {.op = Op::max}).as<std::int64_t>());
}

TEST(Agreement, ASlowRankChangesNothing) {
  for (int step = 0; step < 6; ++step) {
    const auto dawdle = [&] { std::this_thread::sleep_for(rank() == step * 5 % size() ? 4ms : 0ms); };
    const int count = step % 2 == 0 ? 2 : 2500;
    const Dict dict{{"t", tensor_of(DType::f32, {count}, {1.0L * step})}};
    dawdle();
    EXPECT_IDENTICAL(world().all_reduce(dict, {.op = Op::mean}).values, dict);
    dawdle();
    EXPECT_IDENTICAL(world().broadcast(rank() == 0 ? dict : Dict{}, 0), dict);
    dawdle();
    for (const Dict& part : world().gather(dict, last_rank())) EXPECT_IDENTICAL(part, dict);
  }
}

TEST(Agreement, OneRanksRefusalIsAnErrorOnAll) {
  const std::string why = is_last() ? "the shard is unreadable" : "";
  Dict dict{{"n", 1}};
  const std::function<void()> calls[] = {[&] { (void)world().all_reduce(dict, {.refusal = why}); },
                                         [&] { world().all_reduce_in_place(dict, {.refusal = why}); },
                                         [&] { (void)world().all_gather_async(dict, {.refusal = why}).get(); },
                                         [&] { (void)world().broadcast(dict, 0, {.refusal = why}); },
                                         [&] { world().barrier({.refusal = why}); }};
  for (const auto& call : calls)
    EXPECT_ALL_FAIL(call(), Errc::invalid_argument, Ranks{last_rank()}, "the shard is unreadable");
  EXPECT_IDENTICAL(dict, Dict{{"n", 1}});
  if (size() == 1) return;
  EXPECT_ALL_FAIL(world().barrier({.label = is_last() ? "" : "val", .refusal = why}), Errc::call_mismatch,
                  Ranks{last_rank()}, "val", "the shard is unreadable");
}

}  // namespace
}  // namespace dictcomm::test
