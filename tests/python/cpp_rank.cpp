// Rank 1 of test_beside_cpp.py, which makes the same calls in the same order as rank 0.
#include <gtest/gtest.h>
#include <dictcomm/dictcomm.hpp>

#include "tests/support/checks.hpp"

namespace dictcomm::test {
namespace {

Dict score(int hits) { return {{"s", Value::tagged("class:Score", Dict{{"hits", hits}})}}; }
Dict weights(double value) { return {{"w", Tensor::from({value, value})}}; }

void share_values(Communicator& comm, bool is_async) {
  const auto all_gather = [&](const Dict& dict) {
    return is_async ? comm.all_gather_async(dict).get() : comm.all_gather(dict);
  };
  EXPECT_IDENTICAL(all_gather(weights(2)).at(0), weights(1));
  EXPECT_IDENTICAL(all_gather(score(2)).at(0), score(1));
  EXPECT_EQ(all_gather({}).at(0).at("f").tag(), "pickle.item");
  EXPECT_ERROR(all_gather({{"s", Value::tagged("class:Other", 1)}}), Errc::invalid_argument, "on rank 0", "Other");
  EXPECT_IDENTICAL((is_async ? comm.all_reduce_async(score(2)).get() : comm.all_reduce(score(2))).values, score(3));
  Dict mine = weights(2);
  is_async ? comm.all_reduce_in_place_async(mine).get() : comm.all_reduce_in_place(mine);
  EXPECT_IDENTICAL(mine, weights(3));
}

void share_rooted(Communicator& comm) {
  EXPECT_TRUE(comm.gather(weights(2), 0).empty());
  EXPECT_TRUE(comm.gather(score(2), 0).empty());
  EXPECT_IDENTICAL(comm.gather({}, 1).at(0), weights(1));
  EXPECT_IDENTICAL(comm.gather({}, 1).at(0), score(1));
  EXPECT_IDENTICAL(comm.broadcast({}, 0), score(1));
  EXPECT_IDENTICAL(comm.broadcast(score(2), 1), score(2));
  Dict mine = weights(2);
  comm.broadcast_in_place(mine, 0);
  EXPECT_IDENTICAL(mine, weights(1));
}

void share_parts(Communicator& comm) {
  const Dict objects = comm.recv(0);
  const List halves{0.5, 0.5, 0.5, 0.5};
  EXPECT_IDENTICAL(objects.at("ids"), Value(List{0, 1, 2, 3, 4}));
  EXPECT_IDENTICAL(objects.at("twice"), Value::tagged("tuple", List{halves, halves}));
  comm.send(objects, 0);
  EXPECT_ERROR(comm.all_gather({}), Errc::invalid_argument, "contains itself");
  EXPECT_IDENTICAL(comm.scatter({}, 0), score(1));
  EXPECT_IDENTICAL(comm.all_to_all(std::vector{score(2), Dict{}}).at(0), score(1));
  comm.gather_each(score(2), 0, {});
  std::vector<Dict> taken;
  comm.gather_each(score(2), 1, [&](int /*rank*/, Dict dict) { taken.push_back(std::move(dict)); });
  ASSERT_EQ(taken.size(), 2);
  EXPECT_IDENTICAL(taken[0], score(1));
}

TEST(BesidePython, SharesEveryCall) {
  Communicator comm = Communicator::connect();
  share_values(comm, false);
  share_values(comm, true);
  share_rooted(comm);
  share_parts(comm);
  EXPECT_IDENTICAL(comm.all_gather(score(2)).at(0), score(1));  // async on rank 0
  EXPECT_EQ(comm.agree(weights(2)).holders("w"), (std::vector{0, 1}));
  EXPECT_EQ(comm.split(0).all_reduce(2).as<int>(), 3);
  comm.join();
  comm.barrier();
}

}  // namespace
}  // namespace dictcomm::test
