// Config::interrupted ends a wait, and the other ranks learn why.
#include "tests/failures/scene.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

TEST(Interruption, EndsAConnectThatWaitsAsEitherRank) {
  for (const int alone : {0, 1}) {
    expect_ranks_pass(2, [alone](Config config) {
      if (config.rank != alone) return;
      int asked = 0;
      config.interrupted = [&asked] { return ++asked == 3; };
      const Stopwatch stopwatch;
      EXPECT_ERROR(Communicator::connect(config), Errc::bootstrap, "interrupted");
      EXPECT_TRUE(stopwatch.is_at(3 * 50ms));
      EXPECT_EQ(asked, 3);
    });
  }
}

TEST(Interruption, EndsAWaitingCallAndTellsThePeers) {
  const auto has_ended = shared<std::atomic<bool>>();
  expect_ranks_pass(3, [&](Config config) {
    int asks_left = -1;
    config.interrupted = [&asks_left] { return asks_left > 0 ? --asks_left == 0 : false; };
    Communicator comm = Communicator::connect(config);
    comm.barrier();
    if (comm.rank() == 1) asks_left = 3;
    if (comm.rank() == 2) await([&] { return has_ended->load(); });
    const auto call = [&comm] {
      comm.barrier();
      if (comm.rank() != 1) comm.barrier();  // rank 1 had arrived at the first, which may therefore end
    };
    expect_blame(error_from(call), Errc::peer_aborted, 1, {"was interrupted"});
    *has_ended = true;
  });
}

TEST(Interruption, EndsAJoinWhoseCallsNeverWait) {
  expect_ranks_pass(2, [](Config config) {
    bool is_pressed = false;
    config.interrupted = [&is_pressed] { return is_pressed; };
    Communicator comm = Communicator::connect(config);
    comm.barrier();
    is_pressed = comm.rank() == 1;
    const auto keep_calling = [&] {
      for (const auto end = Clock::now() + 20s; Clock::now() < end;) comm.barrier();
    };
    expect_blame(error_from([&] { is_pressed ? comm.join() : keep_calling(); }), Errc::peer_aborted, 1);
  });
}

TEST(Interruption, ATimedWaitLeavesTheCallRunning) {
  const auto has_waited = shared<std::atomic<bool>>();
  expect_ranks_pass(2, [&](const Config& config) {
    Communicator comm = Communicator::connect(config);
    if (comm.rank() == 1) await([&] { return has_waited->load(); });
    Future<Reduced> sum = comm.all_reduce_async({{"n", 1}});
    if (comm.rank() == 0) {
      const Stopwatch stopwatch;
      EXPECT_FALSE(sum.wait_for(20ms));
      EXPECT_TRUE(stopwatch.is_at(20ms));
      *has_waited = true;
    }
    EXPECT_TRUE(sum.wait_for(milliseconds::max()));
    EXPECT_IDENTICAL(sum.get().values, Dict{{"n", 2}});
  });
}

}  // namespace
}  // namespace dictcomm::test
