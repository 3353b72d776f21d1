// commit() and recover() with real processes, one behaviour at a time.
#include "tests/recovery/survivors.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

TEST(Commit, StandsIfOnlyTheDeadRankHadNotEnteredIt) {
  const auto entering = shared<std::atomic<int>>();
  const auto body = [&](const Config& config) {
    Communicator comm = Communicator::connect(config);
    comm.commit();
    if (comm.rank() == 0) {
      await([&] { return *entering == 3; });
      std::this_thread::sleep_for(200ms);
      raise(SIGKILL);
    }
    ++*entering;
    comm.commit();
    expect_blame(error_from([&] { comm.commit(); }), Errc::peer_failed, 0, {"after commit #2"});
    comm = comm.recover();
    expect_members(comm, {1, 2, 3});
  };
  expect_killed(run_ranks(4, body), {0});
}

TEST(Commit, FallsIfASurvivorHadNotAndDoesNotWaitForIt) {
  const auto thrown = shared<std::atomic<int>>();
  const auto body = [&](const Config& config) {
    Communicator comm = Communicator::connect(config);
    if (comm.rank() == 3) signal_after(SIGKILL, 200ms);
    if (comm.rank() == 2) await([&] { return *thrown == 2; });
    expect_blame(error_from([&] { comm.commit(); }), Errc::peer_failed, 3, {"commit #1"});
    ++*thrown;
    comm = comm.recover();
    expect_members(comm, {0, 1, 2});
  };
  expect_killed(run_ranks(4, body), {3});
}

TEST(Commit, CanBeRefusedOrMismatchedOrFollowed) {
  expect_ranks_pass(3, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    EXPECT_ERROR(comm.commit({.refusal = comm.rank() == 1 ? "no loss" : ""}), Errc::invalid_argument, "no loss");
    EXPECT_ERROR(comm.rank() == 1 ? comm.barrier() : comm.commit(), Errc::call_mismatch, "commit", "barrier");
    for (int step = 0; step < comm.rank(); ++step) comm.commit();
    comm.join();
    const std::uint64_t rounds = comm.stats().rounds;
    comm.commit();
    EXPECT_EQ(comm.stats().rounds, rounds + 1);
  });
}

TEST(Recovery, GivesAWholeCommunicatorAgainAndAgain) {
  const auto body = [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    EXPECT_EQ(comm.lost(), Ranks{});
    if (comm.rank() == 0) raise(SIGKILL);
    Future<Reduced> pending = comm.all_reduce_async({{"n", 1}});
    Future<Reduced> queued = comm.all_reduce_async({{"n", 1}});
    Communicator next = comm.recover();
    EXPECT_ERROR(pending.get(), Errc::peer_failed, "rank 0");
    EXPECT_ERROR(queued.get(), Errc::peer_failed, "rank 0");
    EXPECT_ERROR(comm.barrier(), Errc::peer_failed, "rank 0");
    EXPECT_ERROR(comm.recover(), Errc::invalid_argument, "has been recovered");
    comm.abort("this no longer concerns the others");
    expect_members(next, {1, 2, 3, 4, 5});
    EXPECT_TRUE(next.stats().paths[(next.rank() + 1) % 5].starts_with("mapped"));
    EXPECT_IDENTICAL(next.all_reduce_async({{"n", 1}}).get().values.at("n"), 5);
    Worker(next, 300'000).step(Work::reduce_in_place);
    if (next.rank() == 0) next.send({{"n", 7}}, 4);
    if (next.rank() == 4) {
      EXPECT_IDENTICAL(next.recv(0).at("n"), 7);
    }

    Communicator half = next.split(next.rank() % 2);
    const bool is_odd = half.original_rank() % 2 == 1;
    expect_members(half, is_odd ? Ranks{1, 3, 5} : Ranks{2, 4});
    next.barrier();
    if (next.original_rank() == 3) std::this_thread::sleep_for(100ms);
    lose(next, 3);
    next = next.recover();
    expect_members(next, {1, 2, 4, 5});
    EXPECT_EQ(next.lost(), (Ranks{0, 3}));
    if (is_odd) half = half.recover();
    expect_members(half, is_odd ? Ranks{1, 5} : Ranks{2, 4});
  };
  expect_killed(run_ranks(6, body), {0, 3});
}

TEST(Recovery, LeavesOutRanksThatDieBeforeItOrWhileOthersAreInIt) {
  const auto recovering = shared<std::atomic<int>>();
  const auto body = [&](const Config& config) {
    Communicator comm = Communicator::connect(config);
    lose(comm, 2);
    if (comm.rank() == 4) raise(SIGKILL);
    if (comm.rank() == 0) {
      await([&] { return *recovering == 2; });
      std::this_thread::sleep_for(200ms);
      raise(SIGKILL);
    }
    ++*recovering;
    comm = comm.recover();
    expect_members(comm, {1, 3});
    EXPECT_EQ(comm.lost(), (Ranks{0, 2, 4}));
  };
  expect_killed(run_ranks(5, body), {0, 2, 4});
}

TEST(Recovery, GoesOnAfterAnAbortOrAnExitDownToOneRank) {
  expect_ranks_pass(3, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    if (comm.rank() == 0) {
      comm.abort("bad batch");
      EXPECT_ERROR(comm.recover(), Errc::peer_failed, "bad batch", "left out");
      return;
    }
    EXPECT_ERROR(comm.barrier(), Errc::peer_aborted, "bad batch");
    comm = comm.recover();
    expect_members(comm, {1, 2});
    if (comm.rank() == 0) return;
    EXPECT_ERROR(comm.barrier(), Errc::peer_failed, "rank 0", "has exited");
    comm = comm.recover();
    comm.commit();
    comm = comm.recover();
    expect_members(comm, {2});
    EXPECT_EQ(comm.lost(), (Ranks{0, 1}));
  });
}

TEST(Recovery, ByOneRankEndsTheCallsOfTheOthers) {
  expect_ranks_pass(3, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    EXPECT_ERROR(comm.recover({.min_size = 0}), Errc::invalid_argument, "min_size is 0");
    EXPECT_ERROR(comm.recover({.timeout = 0ms}), Errc::invalid_argument, "timeout");
    comm.barrier();
    if (comm.rank() != 1) {
      EXPECT_ERROR(comm.barrier(), Errc::peer_failed, "rank 1", "has called recover()");
    }
    comm = comm.recover();
    expect_members(comm, {0, 1, 2});
  });
}

TEST(Recovery, NeedsTheLeastNumberOfRanksThatTheCallOrTheJobAsksFor) {
  for (const bool by_job : {false, true}) {
    const auto body = [by_job](const Config& config) {
      setenv("DICTCOMM_MIN_RANKS", by_job ? " 3" : "2", 1);
      Communicator comm = Communicator::connect(config);
      lose(comm, 1);
      for (int time = 0; time < 2; ++time) {
        EXPECT_ERROR(comm.recover({.min_size = by_job ? 1 : 3}), Errc::peer_failed, "too few",
                     by_job ? "--min-ranks asks for 3" : "min_size asks for 3");
      }
    };
    expect_killed(run_ranks(3, body), {1});
  }
}

TEST(Recovery, OfAPartOfTheJobIgnoresTheJobsLimit) {
  const auto body = [](const Config& config) {
    setenv("DICTCOMM_SIZE", "4", 1);
    setenv("DICTCOMM_MIN_RANKS", "3", 1);
    Communicator comm = Communicator::connect(config);
    lose(comm, 1);
    comm = comm.recover();
    expect_members(comm, {0});
  };
  expect_killed(run_ranks(2, body), {1});
}

TEST(Recovery, ReachesARankThatWaitsInAnotherGroupOnceThatIsDestroyed) {
  const auto body = [](Config config) {
    config.timeout = 20s;
    Communicator comm = Communicator::connect(config);
    const auto error = error_from([&comm] {
      Communicator row = comm.split(comm.rank() / 2), column = comm.split(comm.rank() % 2);
      comm.barrier();
      if (comm.rank() == 3) raise(SIGKILL);
      row.barrier(), column.barrier();
    });
    EXPECT_TRUE(error && (error->code() == Errc::peer_failed || error->code() == Errc::peer_aborted));
    comm = comm.recover();
    expect_members(comm, {0, 1, 2});
  };
  expect_killed(run_ranks(4, body), {3});
}

TEST(Recovery, TimesOutOnASurvivorThatNeverComesAndThatOneDoesNotGoOnAlone) {
  const auto thrown = shared<std::atomic<int>>();
  const auto body = [&](Config config) {
    config.on_warning = [](std::string_view) {};
    Communicator comm = Communicator::connect(config);
    lose(comm, 0);
    if (comm.rank() == 3) await([&] { return *thrown == 2; });
    const auto error = error_from([&] { return comm.recover({.timeout = 500ms}); });
    ++*thrown;
    ASSERT_TRUE(is_error(error, Errc::timeout, {"pid", "has not arrived"}));
    EXPECT_EQ(error->ranks(), comm.rank() == 3 ? error->ranks() : Ranks{3});
  };
  expect_killed(run_ranks(4, body), {0});
}

TEST(Recovery, ThrowsAnyOtherFatalErrorAgain) {
  const auto thrown = shared<std::atomic<bool>>();
  expect_ranks_pass(2, [&](Config config) {
    config.on_warning = [](std::string_view) {};
    Communicator comm = Communicator::connect(config);
    if (comm.rank() == 1) await([&] { return thrown->load(); });
    // The late rank has all the messages of the first.
    EXPECT_ERROR((comm.commit({.timeout = 100ms}), comm.commit()), Errc::timeout, "rank 1");
    *thrown = true;
    EXPECT_ERROR(comm.recover(), Errc::timeout, "commit #", "rank 1");
  });
}

TEST(Recovery, CanBeInterruptedOrAbortedWhileItWaits) {
  for (const bool aborts : {false, true}) {
    const auto has_thrown = shared<std::atomic<bool>>();
    const auto body = [&](Config config) {
      std::atomic<bool> is_interrupted = false;
      config.interrupted = [&is_interrupted] { return is_interrupted.load(); };
      Communicator comm = Communicator::connect(config);
      lose(comm, 0);
      if (comm.rank() == 2) {
        await([&] { return has_thrown->load(); });
        comm = comm.recover();
        return expect_members(comm, {2});
      }
      const std::jthread other([&] {
        std::this_thread::sleep_for(100ms);
        aborts ? comm.abort("enough") : is_interrupted.store(true);
      });
      EXPECT_ERROR(comm.recover(), aborts ? Errc::peer_failed : Errc::peer_aborted,
                   aborts ? "has left" : "interrupted");
      *has_thrown = true;
    };
    expect_killed(run_ranks(3, body), {0});
  }
}

}  // namespace
}  // namespace dictcomm::test
