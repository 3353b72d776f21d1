// Ranks that are stopped, with and without a heartbeat.
#include "tests/recovery/survivors.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

constexpr auto kHeartbeat = 1s;

/// A rank that wakes finds all the messages of the first.
void two_barriers(Communicator& comm) {
  comm.barrier();
  comm.barrier();
}

struct Stage {
  std::array<std::atomic<pid_t>, 8> processes;
  std::atomic<int> arrived;
  std::atomic<bool> has_sleeper_ended;

  Communicator connect(Config config, Timeout heartbeat = kHeartbeat) {
    processes.at(config.rank.value_or(0)) = getpid();
    config.heartbeat_timeout = heartbeat;
    config.on_warning = [](std::string_view) {};
    return Communicator::connect(config);
  }
  /// The last of `count` ranks to call this lets that rank go on.
  void wake(int rank, int count) {
    if (++arrived == count) kill(processes.at(rank), SIGCONT);
  }
};

TEST(Silence, ARankThatWasLeftOutHearsSoAndCannotDisturbTheOthers) {
  in_lanes(3, 3, [](int lane) {
    kRoutes[2 * lane].choose();
    const auto stage = shared<Stage>();
    expect_ranks_pass(4, [&](const Config& config) {
      Communicator comm = stage->connect(config, config.rank == 2 ? kHeartbeat : Timeout());  // one is enough
      if (comm.rank() == 0) signal_after(SIGSTOP, 30ms);
      const auto error = error_from([&] {
        Worker worker(comm, 200'000);
        for (int step = 0; step < 1'000'000; ++step) worker.step(Work::reduce_in_place), comm.commit();
      });
      if (comm.rank() == 0) {
        expect_blame(error, Errc::peer_failed, 0, {"has been left out"});
        EXPECT_ERROR(comm.recover(), Errc::peer_failed, "has been left out, and the others have gone on");
        stage->has_sleeper_ended = true;
        return comm.abort("in vain");
      }
      expect_blame(error, Errc::peer_failed, 0, {"has been silent for 1 s"});
      comm = comm.recover();
      stage->wake(0, 3);
      Worker worker(comm, 200'000);
      for (int step = 0, since = 0; step < 1'000'000 && since < 50; ++step) {
        worker.step(Work::reduce_in_place);
        since += comm.all_reduce(stage->has_sleeper_ended ? 1 : 0, {.op = Op::min}).as<int>();
      }
      expect_members(comm, {1, 2, 3});
    });
  });
}

TEST(Silence, ARankThatWakesAfterTheOthersHaveFinishedDoesNotGoOnAlone) {
  const auto stage = shared<Stage>();
  expect_ranks_pass(3, [&](const Config& config) {
    std::optional<Communicator> comm = stage->connect(config);
    if (comm->rank() == 2) raise(SIGSTOP);
    EXPECT_ERROR(two_barriers(*comm), Errc::peer_failed, "rank 2");
    if (comm->rank() == 2) {
      EXPECT_ERROR(comm->recover(), Errc::peer_failed, "left out");
      return;
    }
    comm = comm->recover();
    expect_members(*comm, {0, 1});
    comm.reset();
    stage->wake(2, 2);
  });
}

TEST(Silence, HalfOfTheRanksAreNoQuorumButTheDeadDoNotCount) {
  for (const int size : {2, 5}) {
    const auto stage = shared<Stage>();
    const auto body = [&](const Config& config) {
      Communicator comm = stage->connect(config);
      if (comm.rank() == 1) raise(SIGSTOP);
      if (comm.rank() >= 3) raise(SIGKILL);
      EXPECT_ERROR(two_barriers(comm), Errc::peer_failed, "");
      if (size == 2 || comm.rank() == 1) {
        EXPECT_ERROR(comm.recover(), Errc::peer_failed, size == 2 ? "no quorum" : "left out");
      } else {
        comm = comm.recover();
        expect_members(comm, {0, 2});
      }
      stage->wake(1, size == 2 ? 1 : 2);
    };
    expect_killed(run_ranks(size, body), {3, 4});
  }
}

TEST(Silence, IsNotThatOfABusyRankOrOfAJobThatIsSuspendedAsAWhole) {
  const auto stage = shared<Stage>();
  expect_ranks_pass(4, [&](Config config) {
    if (config.rank == 3) {
      await([&] { return stage->arrived == 3; });
      for (const int signal : {SIGSTOP, SIGCONT}) {
        for (int rank = 0; rank < 3; ++rank) kill(stage->processes.at(rank), signal);
        if (signal == SIGSTOP) std::this_thread::sleep_for(2 * kHeartbeat);
      }
      stage->has_sleeper_ended = true;
      return;
    }
    config.size = 3;
    Communicator comm = stage->connect(config);
    ++stage->arrived;
    await([&] { return stage->has_sleeper_ended.load(); });
    if (comm.rank() == 1) std::this_thread::sleep_for(2 * kHeartbeat);
    comm.commit();
    expect_members(comm, {0, 1, 2});
  });
}

TEST(Silence, IsNotThatOfARankThatHasLeft) {
  const auto stage = shared<Stage>();
  expect_ranks_pass(7, [&](const Config& config) {
    Communicator comm = stage->connect(config);
    if (comm.rank() % 3 != 0) return;
    std::this_thread::sleep_for(2 * kHeartbeat);
    if (comm.rank() == 0) comm.send({{"n", 1}}, 3);
    if (comm.rank() == 3) {
      EXPECT_IDENTICAL(comm.recv(0).at("n"), 1);
    }
    ++stage->arrived;
    await([&] { return stage->arrived == 3; });
    comm = comm.recover();
    expect_members(comm, {0, 3, 6});
  });
}

TEST(Silence, WithoutAHeartbeatIsNoDeath) {
  const auto stage = shared<Stage>();
  const auto body = [&](const Config& config) {
    Communicator comm = stage->connect(config, {});
    if (comm.rank() == 1) raise(SIGSTOP);
    if (comm.rank() == 3) std::this_thread::sleep_for(100ms);
    lose(comm, 3);
    EXPECT_ERROR(comm.recover({.timeout = 300ms}), Errc::timeout, "rank 1", "DICTCOMM_HEARTBEAT_TIMEOUT");
    stage->wake(1, 2);
  };
  expect_killed(run_ranks(4, body), {3});
}

}  // namespace
}  // namespace dictcomm::test
