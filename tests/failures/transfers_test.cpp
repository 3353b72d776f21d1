// send and recv among ranks that wait for each other, leave, die or come late.
#include <csignal>
#include <thread>

#include "tests/support/checks.hpp"
#include "tests/support/processes.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

/// Well inside the timeout of 30 minutes, or the limit would kill the ranks.
void expect_all_fail(int size, const std::function<void(Communicator&)>& calls, Errc code,
                     const std::vector<int>& at_fault, const std::vector<std::string>& words) {
  expect_ranks_pass(
      size,
      [&](const Config& config) {
        Communicator comm = Communicator::connect(config);
        const std::optional<Error> error = error_from([&] {
          calls(comm);
          comm.barrier();
        });
        ASSERT_TRUE(is_error(error, code, words)) << "on rank " << comm.rank();
        EXPECT_EQ(error.value().ranks(), at_fault);
      },
      20s);
}

TEST(Deadlocks, ATransferThatFacesACollectiveNamesBoth) {
  for (const int size : {2, 3}) {
    expect_all_fail(
        size,
        [](Communicator& comm) { comm.rank() == 0 ? comm.send({}, 1, {.label = "w"}) : (void)comm.all_reduce(1); },
        Errc::timeout, {0, 1},
        {"wait for each other", R"(send #1 to rank 1 "w" (transfers_test.cpp:)", "all_reduce #1 ("});
  }
  expect_all_fail(2, [](Communicator& comm) { comm.rank() == 1 ? (void)comm.recv(0) : comm.join(); }, Errc::timeout,
                  {0, 1}, {"recv #1 from rank 0", "join #1"});
}

TEST(Deadlocks, ARingOfSendsNamesEachOfThem) {
  expect_all_fail(4,
                  [](Communicator& comm) {
                    if (comm.rank() < 3) comm.send({}, (comm.rank() + 1) % 3);
                  },
                  Errc::timeout, {0, 1, 2}, {"send #1 to rank 1", "send #1 to rank 2", "send #1 to rank 0"});
}

TEST(Deadlocks, SlowTransfersThatTakeTurnsAreNone) {
  expect_ranks_pass(3, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    // Each rank waits long for the one before, so that the news of all three waits forms a ring.
    for (int turn = 0; turn < 3; ++turn) {
      if (comm.rank() == (turn + 1) % 3) (void)comm.recv(turn);
      if (comm.rank() != turn) continue;
      std::this_thread::sleep_for(350ms);
      comm.send({}, (turn + 1) % 3);
    }
    if (comm.rank() == 0) std::this_thread::sleep_for(100ms);
    EXPECT_IDENTICAL(comm.all_reduce(1), 3);
  });
}

// Among 8 ranks, 0 and 3 have no control link to begin with.
TEST(Transfers, GoOnAfterAllOtherRanksHaveLeft) {
  expect_ranks_pass(
      8,
      [](const Config& config) {
        Communicator comm = Communicator::connect(config);
        comm.barrier();
        if (comm.rank() == 0) {
          EXPECT_IDENTICAL(comm.recv(3), Dict{{"n", 3}});
          EXPECT_ERROR(comm.recv(3), Errc::peer_failed, "recv #2 from rank 3", "without making this call");
        } else if (comm.rank() == 3) {
          std::this_thread::sleep_for(600ms);
          comm.send({{"n", 3}}, 0);
        }
      },
      20s);
}

TEST(Transfers, ThePeersDeathIsHeardOfWhoeverHasLeft) {
  for (const auto delay : {100ms, 600ms}) {
    const std::vector<Outcome> outcomes = run_ranks(
        8,
        [delay](const Config& config) {
          Communicator comm = Communicator::connect(config);
          comm.barrier();
          if (comm.rank() == 0) (void)comm.recv(3);
          if (comm.rank() != 3) return;
          std::this_thread::sleep_for(delay);
          raise(SIGKILL);
        },
        20s);
    ASSERT_TRUE(is_error(outcomes[0].error, Errc::peer_failed, {"rank 3"}));
    EXPECT_EQ(outcomes[0].error.value().ranks(), std::vector{3});
  }
}

TEST(Transfers, AThirdRanksAbortEndsThemToo) {
  expect_all_fail(3,
                  [](Communicator& comm) {
                    if (comm.rank() == 2) return comm.abort("bad batch");
                    for (int round = 0; round < 1'000'000'000; ++round)
                      comm.rank() == 0 ? comm.send({}, 1) : (void)comm.recv(0);
                  },
                  Errc::peer_aborted, {2}, {"bad batch"});
}

TEST(Transfers, TheBlameForADelayPassesAlongTheRanksThatWait) {
  expect_all_fail(3,
                  [](Communicator& comm) {
                    if (comm.rank() == 2) return std::this_thread::sleep_for(1500ms);
                    (void)comm.recv(comm.rank() + 1, {.timeout = comm.rank() == 0 ? 700ms : 10s});
                  },
                  Errc::timeout, {2}, {"rank 2", "has not arrived"});
}

}  // namespace
}  // namespace dictcomm::test
