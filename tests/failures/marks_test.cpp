// Many random rounds, and two measurements.
#include "tests/failures/scene.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

Work any_work(Random& random) {
  return random.one_of({Work::barrier, Work::small_reduce, Work::gather, Work::broadcast, Work::reduce_in_place});
}

enum class Blow { kill, kill_connecting, stop_briefly, stop, delay_briefly, delay, mismatch };

struct Chaos {
  explicit Chaos(Random& random)
      : size(2 + random.below(4)),
        victim(random.below(size)),
        blow(static_cast<Blow>(random.below(7))),
        step(random.below(6)),
        moment(random.below(1 << random.below(13))),
        elements(random.one_of({1, 3000, 200'000})),
        seed(random.bits()) {}

  bool times_out() const { return blow == Blow::stop || blow == Blow::delay; }

  void strike() const {
    if (blow == Blow::kill) signal_after(SIGKILL, moment);
    if (blow == Blow::stop || blow == Blow::stop_briefly) signal_after(SIGSTOP, moment);
    if (blow == Blow::delay_briefly) std::this_thread::sleep_for(20 * moment);
    if (blow == Blow::delay) await([this] { return stoppage->thrown == size - 1; });
  }

  void be_rank(Config config) const {
    const bool is_victim = config.rank == victim;
    if (blow == Blow::kill_connecting) {
      if (is_victim) die_while_connecting(config, 1 + step % 2, moment);
      return expect_death_while_connecting(config, victim);
    }
    if (is_victim) stoppage->victim = getpid();
    config.on_warning = [](std::string_view) {};
    Communicator comm = Communicator::connect(config);
    Worker worker(comm, elements);
    Random random(seed);
    const bool is_fatal = blow == Blow::kill || times_out();
    const auto error = error_from([&] {
      for (int now = 0; now < (is_fatal ? 1'000'000 : 10); ++now) {
        const Work work = any_work(random);
        if (now == step && blow == Blow::mismatch) mismatch(worker, work, is_victim);
        worker.step(work, "", times_out() && now >= step ? 1s : 30s, [&] {
          if (now == step && is_victim) strike();
        });
      }
    });
    if (is_fatal) {
      expect_blame(error, times_out() ? Errc::timeout : Errc::peer_failed, victim);
    } else if (error) {
      ADD_FAILURE() << error->what();
    }
    if (times_out()) stoppage->after_error(worker, size);
  }

  /// For a process beside the ranks, which ends brief stops until the victim is gone.
  void be_waker() const {
    await([this] { return stoppage->victim != 0; });
    await([this] { return kill(stoppage->victim, SIGCONT) != 0; }, 10 * moment + 20ms);
  }

  void mismatch(Worker& worker, Work work, bool is_victim) const {
    const Work other = work == Work::barrier ? Work::gather : Work::barrier;
    const bool by_label = step % 2 == 0;
    const auto error =
        error_from([&] { worker.step(is_victim && !by_label ? other : work, is_victim && by_label ? "b" : "a"); });
    expect_blame(error, Errc::call_mismatch, size == 2 ? 1 : victim);  // of two ranks, rank 0 counts as right
  }

  int size, victim;
  Blow blow;
  int step;
  microseconds moment;
  std::size_t elements;
  std::uint64_t seed;
  std::shared_ptr<Stoppage> stoppage = shared<Stoppage>();
};

TEST(Rounds, OfChaosEndInTheRightResultOrTheRightBlame) {
  seeded_rounds(8, [](Random& random) {
    const Chaos chaos(random);
    SCOPED_TRACE(testing::Message() << "blow " << static_cast<int>(chaos.blow) << " on rank " << chaos.victim << " of "
                                    << chaos.size);
    const auto outcomes = run_ranks(chaos.size + (chaos.blow == Blow::stop_briefly ? 1 : 0), [&](Config config) {
      config.size = chaos.size;
      config.rank == chaos.size ? chaos.be_waker() : chaos.be_rank(config);
    });
    expect_ends(outcomes, chaos.victim, chaos.blow <= Blow::kill_connecting ? SIGKILL : 0);
  });
}

TEST(Rounds, OfExitsStraightAfterTheLastCallRaiseNoError) {
  seeded_rounds(4, [](Random& random) {
    const int size = 2 + random.below(4), calls = random.below(4), exiting = random.below(1 << size);
    const std::size_t elements = random.one_of({1, 3000, 200'000});
    expect_ranks_pass(size, [&](const Config& config) {
      Communicator comm = Communicator::connect(config);
      Worker worker(comm, elements);
      for (int call = 0; call < calls; ++call) worker.step(any_work(random));
      if ((exiting >> comm.rank() & 1) != 0) exit_while_connected(testing::Test::HasFailure() ? 1 : 0);
    });
  });
}

TEST(Measured, FromAKillToTheErrorsOfSevenSurvivors) {
  struct Board {
    std::atomic<Clock::time_point> killed;
    std::array<Clock::time_point, 8> thrown;
  };
  std::vector<double> latencies_ms;
  for (int round = 0; round < setting("DICTCOMM_TEST_ROUNDS", 6); ++round) {
    kRoutes[round % kRoutes.size()].choose();
    const int victim = round * 3 % 8;
    const auto board = shared<Board>();
    const auto body = [&](const Config& config) {
      Communicator comm = Communicator::connect(config);
      const auto error = error_from([&] {
        for (int step = 0; step < 100; ++step) {
          if (step == 20 && comm.rank() == victim) {
            board->killed = Clock::now();
            raise(SIGKILL);
          }
          EXPECT_IDENTICAL(comm.all_reduce(1), 8);
        }
      });
      board->thrown[comm.rank()] = Clock::now();
      expect_blame(error, Errc::peer_failed, victim);
    };
    expect_ends(run_ranks(8, body), victim, SIGKILL);
    for (int rank = 0; rank < 8; ++rank) {
      if (rank != victim) latencies_ms.push_back((board->thrown[rank] - board->killed.load()) / 1.0ms);
    }
  }
  std::ranges::sort(latencies_ms);
  std::printf("from a kill to %zu errors: median %.0f ms, worst %.0f ms\n", latencies_ms.size(),
              latencies_ms.at(latencies_ms.size() / 2), latencies_ms.back());
  EXPECT_LT(latencies_ms.back(), 10'000);  // it was noticed, not waited out
}

TEST(Measured, TheShareOfACoreThatARankUsesWhileItWaitsFiveSeconds) {
  in_lanes(3, 3, [](int lane) {
    const Route& route = kRoutes[2 * lane];
    route.choose();
    expect_ranks_pass(2, [&](const Config& config) {
      Communicator comm = Communicator::connect(config);
      if (comm.rank() == 1) std::this_thread::sleep_for(5s);
      const std::clock_t before = std::clock();
      comm.barrier();
      if (comm.rank() == 1) return;
      const double percent = 100.0 * static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / 5;
      std::printf("waiting over %s: %.2f%% of a core\n", route.name, percent);
      EXPECT_LT(percent, 10);  // it slept, and did not spin
    });
  });
}

}  // namespace
}  // namespace dictcomm::test
