// One rank dies, leaves, stops or forks, and the others must say so.
#include <sys/wait.h>

#include <atomic>
#include <cstdio>
#include <fstream>

#include "tests/failures/scene.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

constexpr int kRanks = 4;
constexpr std::size_t kLarge = 1 << 20;

/// All at once, as these tests mostly sleep.
void on_all_routes(const std::function<void()>& test) {
  in_lanes(kRoutes.size(), kRoutes.size(), [&](int route) {
    SCOPED_TRACE(kRoutes[route].name);
    kRoutes[route].choose();
    test();
  });
}

void expect_sticks(Communicator& comm, const std::optional<Error>& first) {
  ASSERT_TRUE(first && !first->recoverable());
  for (const auto& again : {error_from([&] { comm.barrier(); }), error_from([&] { (void)comm.all_gather({}); })}) {
    ASSERT_TRUE(is_error(again, first->code()));
    EXPECT_STREQ(again->what(), first->what());
    EXPECT_EQ(again->ranks(), first->ranks());
  }
}

/// After one call that all have finished, `victim` does `deed`, and the others make another.
std::vector<Outcome> between_calls(int victim, const std::function<void(Communicator&)>& deed, Errc code,
                                   const std::vector<std::string>& words) {
  const auto finished = shared<std::atomic<int>>();
  return run_ranks(kRanks, [&](const Config& config) {
    try {
      Communicator comm = Communicator::connect(config);
      EXPECT_IDENTICAL(comm.all_reduce(1), kRanks);
      ++*finished;
      if (comm.rank() == victim) {
        await([&] { return *finished == kRanks; });
        return deed(comm);
      }
      const Stopwatch stopwatch;
      const auto error = error_from([&] { (void)comm.all_reduce({{"loss", 1.0}}, {.label = "train"}); });
      EXPECT_TRUE(stopwatch.is_within(0ms));  // it was noticed, and not waited out
      expect_blame(error, code, victim, words);
      EXPECT_TRUE(is_error(error, code, {"all_reduce #2 \"train\""}));
      expect_sticks(comm, error);
    } catch (const std::domain_error&) {
      EXPECT_EQ(config.rank, victim);
    }
  });
}

void die(Communicator& /*comm*/) { raise(SIGKILL); }

char state_of(pid_t process) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(process) + "/stat"), line);
  return line.empty() ? '?' : line.at(line.rfind(')') + 2);
}

TEST(Failures, EachRouteIsWhatItsNameSays) {
  in_lanes(kRoutes.size(), kRoutes.size(), [](int route) {
    const std::string_view name = kRoutes[route].name;
    SCOPED_TRACE(name);
    kRoutes[route].choose();
    expect_ranks_pass(kRanks, [name](const Config& config) {
      Communicator comm = Communicator::connect(config);
      const std::uint64_t before = comm.stats().rounds;
      comm.barrier();
      const Stats stats = comm.stats();
      EXPECT_EQ(stats.rounds - before, name.ends_with("_direct") ? 1U : 2U);
      const std::string& path = stats.paths.at(comm.rank() ^ 1);
      EXPECT_EQ(path.starts_with("mapped"), name.starts_with("mapped")) << path;
      EXPECT_EQ(path.find("sysv") == path.find("posix"), name.starts_with("tcp")) << path;  // equal if neither is there
      comm.barrier();  // a rank that has left has no path
    });
  });
}

TEST(Failures, SurvivorsNameTheKilledRank) {
  on_all_routes([] { expect_ends(between_calls(2, die, Errc::peer_failed, {"killed by signal 9"}), 2, SIGKILL); });
}

TEST(Failures, RankZeroMayDieLikeAnyOther) {
  on_all_routes([] { expect_ends(between_calls(0, die, Errc::peer_failed, {}), 0, SIGKILL); });
}

/// The first survivor does `kill_all` with the victims' ids, while the other survivors wait in a call.
void expect_all_named(int size, const std::vector<int>& victims,
                      const std::function<void(const std::vector<pid_t>&)>& kill_all) {
  SCOPED_TRACE(testing::PrintToString(victims) + " of " + std::to_string(size));
  struct Board {
    std::array<std::atomic<pid_t>, 16> ids;
    std::atomic<int> ready;
  };
  const auto board = shared<Board>();
  const auto is_victim = [&victims](int rank) { return std::ranges::count(victims, rank) != 0; };
  int killer = 0;
  while (is_victim(killer)) ++killer;
  const std::vector<Outcome> outcomes = run_ranks(size, [&](const Config& config) {
    Communicator comm = Communicator::connect(config);
    board->ids[comm.rank()] = getpid();
    if (is_victim(comm.rank())) {
      await([&] { return board->ids[victims[0]] != 0 && setpgid(0, board->ids[victims[0]]) == 0; });
    }
    ++board->ready;
    await([&] { return board->ready == size; });
    if (is_victim(comm.rank())) std::this_thread::sleep_for(30s);
    if (comm.rank() == killer) {
      std::this_thread::sleep_for(100ms);
      std::vector<pid_t> ids(victims.size());
      std::ranges::transform(victims, ids.begin(), [&](int victim) { return board->ids[victim].load(); });
      kill_all(ids);
    }
    const auto error = error_from([&] { comm.barrier(); });
    ASSERT_TRUE(is_error(error, Errc::peer_failed, {"rank " + std::to_string(victims[0]) + " ("}));
    EXPECT_EQ(error->ranks(), victims) << error->what();
  });
  for (int rank = 0; rank < size; ++rank) {
    EXPECT_FALSE(outcomes[rank].error) << outcomes[rank].error->what();
    EXPECT_EQ(outcomes[rank].signal, is_victim(rank) ? SIGKILL : 0) << "rank " << rank;
    EXPECT_EQ(outcomes[rank].exit_code, 0) << "rank " << rank;
  }
}

void kill_their_group(const std::vector<pid_t>& ids) { kill(-ids[0], SIGKILL); }

TEST(Failures, SurvivorsNameBothOfTwoRanksKilledAtOnce) {
  on_all_routes([] { expect_all_named(5, {1, 3}, kill_their_group); });
}

TEST(Failures, SurvivorsNameAllTheDeadWhereverTheyWere) {
  // Of 8 ranks, those that are 3 apart have no control link.
  const std::pair<int, std::vector<int>> cases[] = {
      {5, {0, 4}}, {8, {0, 1, 2, 3, 4, 6, 7}}, {8, {1, 2, 4, 5, 6, 7}}, {12, {0, 1, 2, 3, 5, 6, 7, 8, 9, 10}}};
  kRoutes[0].choose();
  for (const auto& [size, victims] : cases) expect_all_named(size, victims, kill_their_group);
}

TEST(Failures, ARankThatIsSlowToDieIsNamedToo) {
  // As a large process is, whose sockets close only once its memory has been freed.
  kRoutes[0].choose();
  expect_all_named(8, {2, 5}, [](const std::vector<pid_t>& ids) {
    kill(ids[1], SIGSTOP);
    await([&] { return state_of(ids[1]) == 'T'; });
    kill(ids[0], SIGKILL);
    std::this_thread::sleep_for(200ms);
    kill(ids[1], SIGKILL);
  });
}

TEST(Failures, ARankThatEndsEarlyIsNamed) {
  on_all_routes([] {
    expect_ends(between_calls(0, [](Communicator&) {}, Errc::peer_failed, {"without making this call"}), 0, 0);
    expect_ends(between_calls(1, [](Communicator&) { exit_while_connected(3); }, Errc::peer_failed, {"has exited"}), 1,
                0, 3);
    expect_ends(between_calls(3, [](Communicator&) { _exit(4); }, Errc::peer_failed, {"exited with status 4"}), 3, 0,
                4);
  });
}

TEST(Failures, AWatchdogThreadMayExitDuringACall) {
  const auto body = [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    comm.barrier();
    if (config.rank == 1) raise(SIGSTOP);  // until run_ranks() kills it
    std::thread([] {
      std::this_thread::sleep_for(200ms);
      exit_while_connected(5);
    }).detach();
    // The stopped rank does not answer the goodbye, so exit() is still saying it when this throws.
    error_from([&] { comm.barrier(); });
    { const Communicator closed = std::move(comm); }
    pause();
  };
  const std::vector<Outcome> outcomes = run_ranks(2, body, 3s);
  EXPECT_EQ(outcomes[0].signal, 0);
  EXPECT_EQ(outcomes[0].exit_code, 5);
}

/// Does `deed` once another thread's exit() has run the destructors of all libraries. Ends with 5 if that goes well.
[[noreturn]] void late_in_an_exit(const std::function<void()>& deed) {
  static std::atomic<bool> is_late = false;
  const auto hold_up = [](void* /*cookie*/, const char* /*text*/, std::size_t /*size*/) -> ssize_t {
    is_late = true;
    std::this_thread::sleep_for(10s);
    _exit(6);
  };
  std::fputc('.', fopencookie(nullptr, "w", {nullptr, hold_up, nullptr, nullptr}));  // the last thing is to flush
  std::thread([] { exit_while_connected(7); }).detach();
  await([] { return is_late.load(); });
  deed();
  _exit(testing::Test::HasFailure() ? 1 : 5);
}

TEST(Failures, AThreadMayCallOrCloseWhileAnotherExits) {
  const auto body = [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    comm.barrier();
    late_in_an_exit([&] {
      if (config.rank == 0) {
        EXPECT_TRUE(is_error(error_from([&] { comm.barrier(); }), Errc::peer_failed));
      }
      const Communicator closed = std::move(comm);
    });
  };
  on_all_routes([&] {
    for (const Outcome& outcome : run_ranks(2, body)) {
      EXPECT_EQ(outcome.signal, 0);
      EXPECT_EQ(outcome.exit_code, 5);
    }
  });
}

TEST(Failures, EveryRankLearnsTheReasonOfAnAbort) {
  on_all_routes([] {
    const auto deed = [](Communicator& comm) {
      comm.abort("bad batch");
      expect_blame(error_from([&] { comm.barrier(); }), Errc::peer_aborted, 1, {"bad batch"});
    };
    expect_ends(between_calls(1, deed, Errc::peer_aborted, {"bad batch"}), 1, 0);
  });
}

TEST(Failures, AnExceptionThatDestroysTheCommunicatorIsReported) {
  on_all_routes([] {
    const auto deed = [](Communicator&) { throw std::domain_error("bad batch"); };
    expect_ends(between_calls(2, deed, Errc::peer_aborted, {"exception"}), 2, 0);
  });
}

TEST(Failures, ADeathDuringStartUpIsNamed) {
  on_all_routes([] {
    for (const auto& [who, threads] : {std::pair{0, 1}, {2, 2}}) {
      const auto body = [victim = who, nth = threads](const Config& config) {
        if (config.rank == victim) die_while_connecting(config, nth, 0us);
        expect_death_while_connecting(config, victim);
      };
      expect_ends(run_ranks(kRanks, body), who, SIGKILL);
    }
  });
}

/// Repeats a large call. The victim gets `signal` a third of the way into its third, going by its second.
std::optional<Error> strike_inside(Worker& worker, Work work, bool is_victim, int signal, Timeout timeout) {
  return error_from([&] {
    worker.step(work);
    Clock::time_point start;
    worker.step(work, "", {}, [&] { start = Clock::now(); });
    const auto delay = std::chrono::duration_cast<microseconds>(Clock::now() - start) / 3;
    worker.step(work, "", timeout, [&] {
      if (is_victim) signal_after(signal, delay);
    });
    for (int step = 0; step < 10'000; ++step) worker.step(work, "", timeout);
  });
}

TEST(Failures, ADeathInsideALargeCallIsNamed) {
  on_all_routes([] {
    for (const Work work : {Work::gather, Work::reduce_in_place}) {
      const int victim = work == Work::gather ? 0 : 3;
      const auto thrown = shared<std::atomic<int>>();
      const auto body = [&](const Config& config) {
        Communicator comm = Communicator::connect(config);
        Worker worker(comm, kLarge);
        const auto error = strike_inside(worker, work, comm.rank() == victim, SIGKILL, {});
        worker.overwrite();
        ++*thrown;
        expect_blame(error, Errc::peer_failed, victim);
        expect_sticks(comm, error);
        await([&] { return *thrown == kRanks - 1; });
        EXPECT_TRUE(worker.is_still_overwritten());
      };
      expect_ends(run_ranks(kRanks, body), victim, SIGKILL);
    }
  });
}

TEST(Failures, ADeathIsNamedWhenAWriteToItsSocketFailsBeforeARead) {
  // The survivor pauses with half a message sent, and finds unread data ahead of the end of the connection.
  in_lanes(4, 8, [](int task) {
    kRoutes[4].choose();
    setenv("UCX_TCP_SNDBUF", "16k", 1);
    const auto body = [task](const Config& config) {
      Communicator comm = Communicator::connect(config);
      Worker worker(comm, 4 * kLarge);
      const auto error = error_from([&] {
        worker.step(Work::gather);
        worker.step(Work::gather, "", {}, [&] {
          comm.barrier();
          if (comm.rank() == 1) return signal_after(SIGKILL, 400ms);
          signal_after(SIGCONT, 800ms);
          signal_after(SIGSTOP, 5ms * (task + 1));
        });
        for (int step = 0; step < 1000; ++step) worker.step(Work::gather);
      });
      expect_blame(error, Errc::peer_failed, 1);
    };
    expect_ends(run_ranks(2, body), 1, SIGKILL);
  });
}

TEST(Failures, CtrlCEndsARankWhileItConnectsAndInsideACall) {
  on_all_routes([] {
    const auto connecting = [](const Config& config) {
      std::signal(SIGINT, SIG_DFL);
      if (config.rank == 1) die_while_connecting(config, 1, 0us, SIGINT);
      expect_death_while_connecting(config, 1);
    };
    expect_ends(run_ranks(3, connecting), 1, SIGINT);

    const auto victim = shared<std::atomic<pid_t>>();
    const auto calling = [&](const Config& config) {
      std::signal(SIGINT, SIG_DFL);
      Communicator comm = Communicator::connect(config);
      if (comm.rank() == 1) {
        *victim = getpid();
        signal_after(SIGINT, 50ms);
      } else {
        // It stays unreaped for as long as rank 0 runs.
        await([&] { return *victim != 0 && state_of(*victim) == 'Z'; });
      }
      const auto error = error_from([&] {
        comm.barrier();
        comm.barrier();
      });
      expect_blame(error, Errc::peer_failed, 1, {"killed by signal 2"});
    };
    expect_ends(run_ranks(3, calling), 1, SIGINT);
  });
}

TEST(Failures, AnUnreapedRankIsDeadThoughItsChildLives) {
  on_all_routes([] {
    struct Board {
      std::atomic<pid_t> victim, child;
      std::atomic<int> thrown;
    };
    const auto board = shared<Board>();
    const auto body = [&](const Config& config) {
      Communicator comm = Communicator::connect(config);
      if (comm.rank() == 1) {
        board->victim = getpid();
        if (fork() == 0) {
          board->child = getpid();
          await([&] { return board->thrown == 2; });
          _exit(0);
        }
        await([&] { return board->child != 0; });
        raise(SIGKILL);
      }
      expect_blame(error_from([&] { comm.barrier({.timeout = 20s}); }), Errc::peer_failed, 1, {"signal 9"});
      if (comm.rank() == 0) await([&] { return state_of(board->victim) == 'Z'; });
      EXPECT_TRUE(std::string("RSD").find(state_of(board->child)) != std::string::npos);
      ++board->thrown;
    };
    expect_ends(run_ranks(3, body), 1, SIGKILL);
  });
}

TEST(Failures, ForkedChildrenCannotCallAndDoTheParentNoHarm) {
  on_all_routes([] {
    expect_ranks_pass(3, [](const Config& config) {
      std::optional<Communicator> comm = Communicator::connect(config);
      Worker worker(*comm, kLarge / 8);
      for (const bool destroys : {false, true}) {
        worker.step(Work::gather);
        std::fflush(nullptr);
        const pid_t child = fork();
        if (child == 0) {
          EXPECT_ERROR(comm->barrier(), Errc::invalid_argument, "forked");
          EXPECT_ERROR(comm->abort("from a child"), Errc::invalid_argument, "forked");
          if (destroys) comm.reset();
          exit_while_connected(testing::Test::HasFailure() ? 1 : 0);
        }
        int status = -1;
        EXPECT_EQ(waitpid(child, &status, 0), child);
        EXPECT_EQ(status, 0);
        worker.step(Work::reduce_in_place);
      }
    });
  });
}

/// After "load", `victim` stops or dawdles until it has been warned of or, with a timeout, until the others have
/// thrown.
void hold_up(int victim, bool stops, Timeout timeout) {
  struct Board {
    std::atomic<pid_t> victim;
    std::atomic<int> loaded, warnings, thrown;
  };
  const auto board = shared<Board>();
  const std::vector<std::string> words{"rank " + std::to_string(victim) + " (", "all_reduce #2 \"train\"",
                                       stops ? "stopped" : "has not arrived", "call was barrier #1 \"load\""};
  expect_ranks_pass(kRanks, [&](Config config) {
    config.warn_after = 200ms;
    config.on_warning = [&](std::string_view warning) {
      if (warning.find("#2") == std::string::npos || config.rank == victim || board->warnings++ != 0) return;
      EXPECT_TRUE(is_error(Error(Errc::timeout, std::string(warning)), Errc::timeout, words));
      if (!timeout) kill(board->victim, SIGCONT);
    };
    Communicator comm = Communicator::connect(config);
    const auto train = [&] {
      EXPECT_IDENTICAL(comm.all_reduce(2, {.label = "train", .timeout = timeout}), 2 * kRanks);
    };
    comm.barrier({.label = "load"});
    if (comm.rank() == victim) board->victim = getpid();
    ++board->loaded;
    await([&] { return board->loaded == kRanks; });
    if (comm.rank() == victim) {
      if (stops) raise(SIGSTOP);
      await([&] { return timeout ? board->thrown == kRanks - 1 : board->warnings != 0; });
    } else if (stops) {
      await([&] { return state_of(board->victim) == 'T'; });
    }
    const Stopwatch stopwatch;
    if (!timeout) {
      train();
      EXPECT_TRUE(stopwatch.is_within(*config.warn_after));  // the warning is what lets the victim go on
      return;
    }
    // The victim may find all that it needs for this call waiting for it, and then fails in the next.
    const auto error = error_from([&] {
      train();
      if (comm.rank() == victim) comm.barrier();
    });
    EXPECT_TRUE(stopwatch.is_within(*timeout));
    expect_blame(error, Errc::timeout, victim, {words[2], words[3]});
    expect_sticks(comm, error);
    if (++board->thrown == kRanks - 1) kill(board->victim, SIGCONT);
  });
  EXPECT_GE(board->warnings, 1);
}

TEST(Delays, AStoppedRankIsWarnedOfAndTheResultIsRight) {
  on_all_routes([] { hold_up(2, true, {}); });
}
TEST(Delays, ALateRankIsWarnedOfAndTheResultIsRight) {
  on_all_routes([] { hold_up(0, false, {}); });
}
TEST(Delays, ARankStoppedPastTheDeadlineIsNamedAlone) {
  on_all_routes([] { hold_up(0, true, 2s); });
}
TEST(Delays, ARankLatePastTheDeadlineIsNamedAlone) {
  on_all_routes([] { hold_up(3, false, 1s); });
}

TEST(Delays, ARankStoppedInsideALargeCallNeitherWritesNorReadsTheOthersMemoryLater) {
  constexpr Work kWorks[] = {Work::broadcast, Work::gather, Work::reduce_in_place};
  in_lanes(9, 9, [&](int task) {
    const Route& route = kRoutes[task / 3 * 2 + task % 2];
    SCOPED_TRACE(testing::Message() << route.name << ", work " << task % 3);
    route.choose();
    const auto stoppage = shared<Stoppage>();
    expect_ranks_pass(3, [&](Config config) {
      config.on_warning = [](std::string_view) {};
      if (config.rank == 1) stoppage->victim = getpid();
      Communicator comm = Communicator::connect(config);
      Worker worker(comm, kLarge);
      expect_blame(strike_inside(worker, kWorks[task % 3], comm.rank() == 1, SIGSTOP, 2s), Errc::timeout, 1);
      stoppage->after_error(worker, 3);
    });
  });
}

TEST(Delays, AJobThatIsSuspendedAsAWholeGoesOn) {
  kRoutes[0].choose();
  expect_ranks_pass(2, [](Config config) {
    config.on_warning = [](std::string_view) {};
    Communicator comm = Communicator::connect(config);
    signal_after(SIGCONT, 2200ms);
    signal_after(SIGSTOP, 100ms);
    if (comm.rank() == 1) std::this_thread::sleep_for(2400ms);
    EXPECT_IDENTICAL(comm.all_reduce(1, {.timeout = 2s}), 2);
  });
}

}  // namespace
}  // namespace dictcomm::test
