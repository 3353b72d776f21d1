// Async calls, groups and joined ranks while others are late, die or abort. ThreadSanitizer runs these too.
#include <sys/wait.h>

#include "tests/failures/scene.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

void on_two_routes(const std::function<void()>& test) {
  for (const Route& route : {kRoutes[0], kRoutes[5]}) {
    SCOPED_TRACE(route.name);
    route.choose();
    test();
  }
}

int threads() {
  struct stat tasks {};
  stat("/proc/self/task", &tasks);
  return static_cast<int>(tasks.st_nlink);
}

TEST(Threads, AnAsyncCallProgressesUnaskedAndOnlyThenCostsAThread) {
  on_two_routes([] {
    const auto stage = shared<std::atomic<int>>();
    expect_ranks_pass(2, [&](const Config& config) {
      Communicator comm = Communicator::connect(config);
      const int before = threads();
      Dict grads{{"w", Tensor::from(std::vector<float>(1 << 20, 1))}};
      comm.all_reduce_in_place(grads);
      EXPECT_EQ(threads(), before);
      if (comm.rank() == 0) {
        Future<Contributions> future = comm.all_reduce_in_place_async(grads);
        EXPECT_FALSE(future.ready());
        EXPECT_EQ(threads(), before + 1);
        *stage = 1;
        await([&] { return *stage == 2; });  // the peer's call has ended while this thread made none
      } else {
        await([&] { return *stage == 1; });
        comm.all_reduce_in_place(grads);
        *stage = 2;
      }
      EXPECT_EQ(grads.at("w"), Tensor::from(std::vector<float>(1 << 20, 4)));
    });
  });
}

TEST(Threads, ResultsAreMadeAndFreedOnDifferentThreadsAndOutliveTheCommunicator) {
  on_two_routes([] {
    expect_ranks_pass(3, [](const Config& config) {
      std::optional<Communicator> comm = Communicator::connect(config);
      Communicator group = comm->split(0);
      Dict losses{{"a", 0.0}, {"b", 1.0}, {"c", 1.0}, {"d", 1.0}};
      Future<Reduced> previous = comm->all_reduce_async(losses);
      for (int step = 1; step <= 300; ++step) {
        losses["a"] = 1.0 * step;
        if (step % 10 == 0) losses[step] = 1.0;
        Future<Reduced> next = comm->all_reduce_async(losses);
        EXPECT_IDENTICAL(group.all_reduce(losses).values.at("a"), 3.0 * step);
        const Reduced sum = std::exchange(previous, std::move(next)).get();
        EXPECT_IDENTICAL(sum.values.at("a"), 3.0 * (step - 1));
        EXPECT_EQ(sum.count("a"), 3);
      }
      comm.reset();
      EXPECT_IDENTICAL(previous.get().values.at("a"), 900.0);
    });
  });
}

TEST(Threads, EveryPendingFutureNamesTheRankThatDied) {
  on_two_routes([] {
    const auto body = [](const Config& config) {
      Communicator comm = Communicator::connect(config);
      comm.barrier();
      if (comm.rank() == 1) raise(SIGKILL);
      Future<Reduced> first = comm.all_reduce_async({{"n", 1}});
      Future<std::vector<Dict>> second = comm.all_gather_async({});
      expect_blame(error_from([&] { second.get(); }), Errc::peer_failed, 1);
      expect_blame(error_from([&] { first.get(); }), Errc::peer_failed, 1);
      expect_blame(error_from([&] { comm.barrier(); }), Errc::peer_failed, 1);
    };
    expect_ends(run_ranks(3, body), 1, SIGKILL);
  });
}

TEST(Threads, AnAbortEndsThePendingCallsOfItsOwnRank) {
  on_two_routes([] {
    const auto has_ended = shared<std::atomic<bool>>();
    expect_ranks_pass(2, [&](const Config& config) {
      Communicator comm = Communicator::connect(config);
      if (comm.rank() == 0) {
        Future<Reduced> running = comm.all_reduce_async({{"n", 1}});
        Future<Reduced> queued = comm.all_reduce_async({{"n", 1}});
        std::this_thread::sleep_for(20ms);
        comm.abort("bad batch");
        expect_blame(error_from([&] { running.get(); }), Errc::peer_aborted, 0, {"bad batch"});
        expect_blame(error_from([&] { queued.get(); }), Errc::peer_aborted, 0, {"bad batch"});
        *has_ended = true;
      } else {
        await([&] { return has_ended->load(); });
        expect_blame(error_from([&] { (void)comm.all_reduce(Dict{{"n", 1}}); }), Errc::peer_aborted, 0, {"bad batch"});
      }
    });
  });
}

TEST(Threads, SeveralThreadsMayAbortWhileCallsRun) {
  on_two_routes([] {
    expect_ranks_pass(2, [](const Config& config) {
      Communicator comm = Communicator::connect(config);
      std::atomic<int> calls = 0;
      std::vector<std::jthread> watchdogs;
      for (int i = 0; comm.rank() == 0 && i < 4; ++i) {
        watchdogs.emplace_back([&, i] {
          await([&] { return calls.load(std::memory_order_relaxed) > 100; }, microseconds(50));
          comm.abort("watchdog " + std::to_string(i));
        });
      }
      const auto error = error_from([&] {
        while (++calls < 100'000'000) (void)comm.all_reduce(1);
      });
      expect_blame(error, Errc::peer_aborted, 0, {"watchdog"});
      calls = 100'000'000;
      watchdogs.clear();
      EXPECT_ERROR(comm.barrier(), Errc::peer_aborted, error.value().what());
    });
  });
}

TEST(Threads, ALateRankIsNamedAtTheDeadlineOfEachNewCall) {
  const std::function<void(Communicator&)> calls[] = {
      [](Communicator& comm) { comm.all_reduce_async({}, {.timeout = 300ms}).get(); },
      [](Communicator& comm) { comm.join({.timeout = 300ms}); },
      [](Communicator& comm) { comm.split(0, {.timeout = 300ms}); },
      [](Communicator& comm) {
        Dict dict;
        comm.broadcast_in_place(dict, 0, {.timeout = 300ms});
      }};
  kRoutes[0].choose();
  for (const auto& call : calls) {
    const auto has_ended = shared<std::atomic<bool>>();
    expect_ranks_pass(2, [&](Config config) {
      config.log = LogLevel::off;
      Communicator comm = Communicator::connect(config);
      if (comm.rank() == 1) return await([&] { return has_ended->load(); });
      const Stopwatch stopwatch;
      expect_blame(error_from([&] { call(comm); }), Errc::timeout, 1, {"has not arrived"});
      EXPECT_TRUE(stopwatch.is_at(300ms));
      *has_ended = true;
    });
  }
}

TEST(Threads, ADeathFailsItsOwnGroupAndTheParentButNoOtherGroup) {
  on_two_routes([] {
    const auto is_dead = shared<std::atomic<bool>>();
    const auto body = [&](const Config& config) {
      Communicator comm = Communicator::connect(config);
      Communicator group = comm.split(comm.rank() % 2);
      comm.barrier();
      if (comm.rank() == 3) raise(SIGKILL);
      if (comm.rank() == 1) {
        expect_blame(error_from([&] { group.join(); }), Errc::peer_failed, 1);  // rank 3 is the group's second
        *is_dead = true;
      } else {
        await([&] { return is_dead->load(); });
        EXPECT_IDENTICAL(group.all_reduce(comm.rank()), 2);
      }
      expect_blame(error_from([&] { comm.barrier(); }), Errc::peer_failed, 3);
    };
    expect_ends(run_ranks(4, body), 3, SIGKILL);
  });
}

TEST(Threads, ADeathDuringASplitIsNamedAsTheParentCountsRanks) {
  kRoutes[0].choose();
  in_lanes(3, 9, [](int round) {
    const auto body = [round](const Config& config) {
      Communicator comm = Communicator::connect(config);
      comm.barrier();
      if (comm.rank() == 3) signal_after(SIGKILL, round * round * 1ms);
      const auto error = error_from([&] {
        const Communicator group = comm.split(comm.rank() % 2);
        if (comm.rank() == 3) pause();
        comm.barrier();
      });
      expect_blame(error, Errc::peer_failed, 3);
    };
    expect_ends(run_ranks(4, body), 3, SIGKILL);
  });
}

TEST(Threads, AnErrorThatNobodyTookIsAWarning) {
  expect_ranks_pass(1, [](Config config) {
    std::vector<std::string> warnings;
    config.on_warning = [&](std::string_view text) { warnings.emplace_back(text); };
    Communicator comm = Communicator::connect(config);
    (void)comm.all_reduce_async({{"n", 1}});
    (void)comm.all_reduce_async({{"name", "text"}});
    ASSERT_EQ(warnings.size(), 1U);
    EXPECT_NE(warnings[0].find(R"("name" is)"), std::string::npos) << warnings[0];
  });
}

// Many times, so that the caller is often done with an error before the async thread is done with its call.
TEST(Threads, AnErrorIsReadAndFreedWhileTheAsyncThreadTidiesUp) {
  expect_ranks_pass(1, [](Config config) {
    constexpr int kRounds = 2000;
    int warnings = 0;
    config.on_warning = [&](std::string_view) { ++warnings; };
    Communicator comm = Communicator::connect(config);
    for (int round = 0; round < kRounds; ++round) {
      EXPECT_ERROR(comm.all_reduce_async({{"name", "text"}}).get(), Errc::invalid_argument, R"("name" is)");
      (void)comm.all_reduce_async({{"name", "text"}});
    }
    EXPECT_EQ(warnings, kRounds);
  });
}

TEST(Threads, AFailureThatNobodyTookIsOneWarning) {
  expect_ranks_pass(2, [](Config config) {
    std::vector<std::string> warnings;
    config.on_warning = [&](std::string_view text) { warnings.emplace_back(text); };
    Communicator comm = Communicator::connect(config);
    if (comm.rank() == 1) return;
    for (int call = 0; call < 3; ++call) (void)comm.all_reduce_async({{"n", 1}});
    ASSERT_EQ(warnings.size(), 1U);
    EXPECT_NE(warnings[0].find("rank 1"), std::string::npos) << warnings[0];
  });
}

TEST(Threads, AWarningInsideAnAsyncCallMayAskForStatsButMakeNoCall) {
  const auto has_warned = shared<std::atomic<bool>>();
  expect_ranks_pass(2, [&](Config config) {
    std::optional<Communicator> comm;
    config.warn_after = 300ms;
    config.on_warning = [&](std::string_view text) {
      if (!text.starts_with("all_reduce")) return;
      EXPECT_EQ(comm->stats().calls, 1U);
      EXPECT_ERROR(comm->barrier(), Errc::invalid_argument, "inside an async");
      *has_warned = true;
    };
    comm = Communicator::connect(config);
    if (comm->rank() == 1) await([&] { return has_warned->load(); });
    EXPECT_IDENTICAL(comm->all_reduce_async({{"n", 1}}).get().values, Dict{{"n", 2}});
  });
}

TEST(Threads, AForkedChildNeitherWaitsForNorGetsItsParentsFuture) {
  kRoutes[0].choose();
  const auto has_forked = shared<std::atomic<bool>>();
  expect_ranks_pass(2, [&](const Config& config) {
    Communicator comm = Communicator::connect(config);
    if (comm.rank() == 1) await([&] { return has_forked->load(); });
    std::optional<Future<Reduced>> future = comm.all_reduce_async({{"n", 1}});
    if (comm.rank() == 0) {
      std::this_thread::sleep_for(50ms);  // a sanitizer's allocator may not be in use during a fork
      const pid_t child = fork();
      if (child == 0) {
        EXPECT_ERROR(future->get(), Errc::invalid_argument, "forked");
        future.reset();
        _exit(testing::Test::HasFailure() ? 1 : 0);
      }
      int status = -1;
      EXPECT_EQ(waitpid(child, &status, 0), child);
      EXPECT_EQ(status, 0);
      *has_forked = true;
    }
    EXPECT_IDENTICAL(future->get().values, Dict{{"n", 2}});
  });
}

}  // namespace
}  // namespace dictcomm::test
