// A call that has returned is finished: its rank may block elsewhere, and no peer is left waiting for it.
#include "tests/failures/scene.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

/// Stands for MPI_Barrier: it blocks, and does nothing for dictcomm meanwhile.
struct ForeignBarrier {
  std::atomic<int> arrivals;

  void pass(int size) {
    const int round = arrivals++ / size;
    await([&] { return arrivals >= (round + 1) * size; }, microseconds(200));
  }
};

Dict bytes_of_rank(int rank, int size) { return {{"t", Tensor::from(std::vector<std::int32_t>(size / 4, rank + 1))}}; }

Dict keys_of(int size) {
  Dict dict;
  for (int i = 0; i < size / 14; ++i) dict["loss/" + std::to_string(size + i)] = 1;
  return dict;
}

/// Each kind of call, with about `size` bytes from each rank.
std::vector<std::function<void()>> every_call(Communicator& comm, int size) {
  const int last = comm.size() - 1;
  const Dict mine = bytes_of_rank(comm.rank(), size), lasts = bytes_of_rank(last, size);
  const Dict keys = keys_of(std::min(size, 40'000));
  const std::string text(size, 'x');
  return {
      [=, &comm] { EXPECT_IDENTICAL(comm.all_gather(mine).at(last), lasts); },
      [=, &comm] { EXPECT_IDENTICAL(comm.all_gather_async(mine).get().at(last), lasts); },
      [=, &comm] { EXPECT_EQ(comm.all_gather_object(text).at(last), text); },
      [=, &comm] { EXPECT_EQ(std::ssize(comm.gather(mine, 0)), comm.rank() == 0 ? last + 1 : 0); },
      [=, &comm] { EXPECT_IDENTICAL(comm.broadcast(mine, last), lasts); },
      [=, &comm] {
        Dict dict = bytes_of_rank(comm.rank(), size);
        comm.broadcast_in_place(dict, last);
        EXPECT_IDENTICAL(dict, lasts);
      },
      [=, &comm] { EXPECT_IDENTICAL(comm.all_reduce(mine, {.op = Op::max}).values, lasts); },
      [=, &comm] { EXPECT_IDENTICAL(comm.all_reduce(keys, {.op = Op::max}).values, keys); },
      [=, &comm] {
        Dict dict = bytes_of_rank(comm.rank(), size);
        comm.all_reduce_in_place(dict, {.op = Op::max});
        EXPECT_IDENTICAL(dict, lasts);
      },
      [=, &comm] { EXPECT_EQ(comm.agree(keys).keys().size(), keys.size()); },
      [=, &comm] { EXPECT_ERROR(comm.barrier({.refusal = text}), Errc::invalid_argument); },
      [=, &comm] {
        if (comm.rank() == last) {
          EXPECT_IDENTICAL(comm.all_gather(mine).at(last), lasts);
        }
        comm.join();
      },
  };
}

void expect_finished(int ranks, const char* direct_ranks, const std::vector<int>& sizes) {
  const auto barrier = shared<ForeignBarrier>();
  expect_ranks_pass(ranks, [&](Config config) {
    Route{"", "tcp", "0", direct_ranks}.choose();
    for (const char* buffer : {"UCX_TCP_SNDBUF", "UCX_TCP_RCVBUF"}) setenv(buffer, "4k", 1);
    config.timeout = 20s;
    Communicator comm = Communicator::connect(config);
    barrier->pass(ranks);
    Communicator group = comm.split(comm.rank() / 3);
    barrier->pass(ranks);
    int turn = 0;
    for (const int size : sizes) {
      for (const auto& call : every_call(comm, size)) {
        // The last to come has all that it needs at once, and is the likeliest to leave with bytes unsent.
        if (++turn % ranks == comm.rank()) std::this_thread::sleep_for(3ms);
        call();
        barrier->pass(ranks);
        ASSERT_FALSE(testing::Test::HasFailure()) << "at turn " << turn;
      }
    }
  });
}

TEST(Finished, AfterOneRound) { expect_finished(2, "8", {7000, 15'000}); }

TEST(Finished, AfterRoundsAlongTheTree) { expect_finished(3, "1", {7000}); }

TEST(FinishedAtScale, WithMoreRanksAndSizes) { expect_finished(5, "8", {200, 3000, 20'000}); }

TEST(FinishedAtScale, With32Ranks) { expect_finished(32, "8", {7000}); }

}  // namespace
}  // namespace dictcomm::test
