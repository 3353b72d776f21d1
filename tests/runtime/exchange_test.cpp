// scatter, all_to_all and gather_each.
#include "tests/runtime/world.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {
namespace {

/// Every kind of value. By turns it has a large frame, a large tensor, or nothing at all.
Dict part(int from, int to, int seed) {
  Random random(seed * 10'000 + from * 100 + to);
  Dict dict = random.dict();
  if (random.one_in(3)) dict["text"] = std::string(150'000 + from, static_cast<char>('a' + to));
  if (random.one_in(3)) dict["large"] = random.tensor(DType::f32, {300 + to, 101});
  return random.one_in(8) ? Dict() : dict;
}

std::vector<Dict> parts_of(int from, int seed) {
  std::vector<Dict> parts;
  for (const int to : ranks_from(0)) parts.push_back(part(from, to, seed));
  return parts;
}

TEST(Scatter, GivesEachRankItsPartOfTheRoots) {
  for (int seed = 0; seed < 4; ++seed) {
    const int root = seed % 2 == 0 ? 0 : last_rank();
    const std::vector<Dict> parts = rank() == root ? parts_of(root, seed) : std::vector<Dict>(seed);
    EXPECT_IDENTICAL(world().scatter(parts, root), part(root, rank(), seed));
  }
}

TEST(AllToAll, GivesEachRankItsPartOfEveryRanks) {
  for (int seed = 0; seed < 3; ++seed) {
    const std::vector<Dict> received = world().all_to_all(parts_of(rank(), seed));
    ASSERT_EQ(std::ssize(received), size());
    for (const int from : ranks_from(0)) EXPECT_IDENTICAL(received[from], part(from, rank(), seed));
  }
}

TEST(AllToAll, ResultsShareNoMemoryWithTheParts) {
  const std::vector parts(size(), Dict{{"t", tensor_of(DType::f32, {70'000}, {1})}});
  world().all_to_all(parts)[rank()].at("t").as<Tensor>().data<float>()[0] = 2;
  EXPECT_EQ(parts[0].at("t"), tensor_of(DType::f32, {70'000}, {1}));
}

TEST(AllToAll, AnotherNumberOfPartsIsAnErrorOnAll) {
  const std::vector<Dict> parts(size() + (is_last() ? 1 : 0));
  EXPECT_ALL_FAIL(world().all_to_all(parts), Errc::invalid_argument, Ranks{last_rank()}, "one for each rank");
  EXPECT_ALL_FAIL(world().scatter({}, 0), Errc::invalid_argument, Ranks{0}, "the number of parts is 0");
  EXPECT_ALL_FAIL(world().scatter(parts, -1), Errc::invalid_argument, ranks_from(0), "root");
}

TEST(AllToAll, IsAnotherCallThanScatterAndGatherEachThanGather) {
  NEEDS_RANKS(2);
  const std::vector<Dict> parts(size());
  EXPECT_ALL_FAIL(is_last() ? (void)world().scatter(parts, 0) : (void)world().all_to_all(parts), Errc::call_mismatch,
                  Ranks{last_rank()}, "all_to_all", "scatter with root 0");
  EXPECT_ALL_FAIL(is_last() ? world().gather_each({}, 0, {}) : (void)world().gather({}, 0), Errc::call_mismatch,
                  Ranks{last_rank()}, "gather_each with root 0");
}

TEST(GatherEach, HandsTheRootOneDictAfterAnotherInRankOrder) {
  for (int seed = 0; seed < 4; ++seed) {
    const int root = seed % 2 == 0 ? 0 : last_rank();
    Ranks order;
    world().gather_each(part(rank(), root, seed), root, [&](int from, const Dict& dict) {
      order.push_back(from);
      EXPECT_IDENTICAL(dict, part(from, root, seed));
    });
    EXPECT_EQ(order, rank() == root ? ranks_from(0) : Ranks());
  }
}

TEST(GatherEach, WhatTakeThrowsIsAnErrorOnAll) {
  int taken = 0;
  const auto refuse = [&taken](int /*from*/, const Dict& /*dict*/) {
    ++taken;
    throw std::runtime_error("the disk is full");
  };
  EXPECT_ALL_FAIL(world().gather_each(part(rank(), 0, 1), 0, refuse), Errc::invalid_argument, Ranks{0},
                  "rank 0 threw: the disk is full");
  EXPECT_EQ(taken, rank() == 0 ? 1 : 0);
  EXPECT_ALL_FAIL(world().gather_each({}, 0, {}), Errc::invalid_argument, Ranks{0}, "no function");
}

TEST(GatherEach, TakeCannotMakeCallsOnTheSameCommunicator) {
  const auto blocking = [](int /*from*/, const Dict& /*dict*/) { world().barrier(); };
  const auto async = [](int /*from*/, const Dict& dict) { (void)world().all_gather_async(dict); };
  EXPECT_ALL_FAIL(world().gather_each({}, 0, blocking), Errc::invalid_argument, Ranks{0}, "inside gather_each");
  EXPECT_ALL_FAIL(world().gather_each({}, 0, async), Errc::invalid_argument, Ranks{0}, "inside gather_each");
}

TEST(Join, FollowsScatterAllToAllAndGatherEachWithEmptyDicts) {
  NEEDS_RANKS(2);
  if (is_last()) return world().join();
  const auto expected = [](int from, int to) { return from == last_rank() ? Dict() : part(from, to, 1); };
  EXPECT_IDENTICAL(world().scatter(parts_of(0, 1), 0), part(0, rank(), 1));
  const std::vector<Dict> received = world().all_to_all(parts_of(rank(), 1));
  for (const int from : ranks_from(0)) EXPECT_IDENTICAL(received.at(from), expected(from, rank()));
  world().gather_each(part(rank(), 0, 1), 0,
                      [&](int from, const Dict& dict) { EXPECT_IDENTICAL(dict, expected(from, 0)); });
  world().join();
}

}  // namespace
}  // namespace dictcomm::test
