// What the tests of failures share: ways to connect, ways to strike a rank, and calls that check their own results.
#pragma once
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <thread>

#include "tests/support/checks.hpp"
#include "tests/support/processes.hpp"
#include "tests/support/random_values.hpp"
#include "tests/support/stopwatch.hpp"

namespace dictcomm::test {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;
using std::chrono::milliseconds;

/// What carries the data, and whether ranks agree in one round or in logarithmic ones.
struct Route {
  const char* name;
  const char* transports;
  const char* mapped_ranks;
  const char* direct_ranks;

  /// For the ranks that are forked from here on.
  void choose() const {
    setenv("UCX_NET_DEVICES", "lo", 1);
    setenv("UCX_TLS", transports, 1);
    setenv("DICTCOMM_MAPPED_RANKS", mapped_ranks, 1);
    setenv("DICTCOMM_DIRECT_RANKS", direct_ranks, 1);
  }
};
inline constexpr std::array<Route, 6> kRoutes{{{"mapped_direct", "all", "64", "8"},
                                               {"mapped_log", "all", "64", "1"},
                                               {"shm_direct", "all", "0", "8"},
                                               {"shm_log", "all", "0", "1"},
                                               {"tcp_direct", "tcp", "0", "8"},
                                               {"tcp_log", "tcp", "0", "1"}}};

/// A T that the test shares with the processes that it forks.
template <class T>
std::shared_ptr<T> shared() {
  void* memory = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {new (memory) T{}, [](T* object) { munmap(object, sizeof(T)); }};
}

inline void await(const std::function<bool()>& condition, microseconds pause = milliseconds(2)) {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(40);
  while (!condition()) {
    ASSERT_TRUE(Clock::now() < deadline) << "waited in vain";
    std::this_thread::sleep_for(pause);
  }
}

/// Has the kernel send this process a signal, wherever it is by then.
inline void signal_after(int signal, microseconds delay) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = signal;
  timer_t timer{};
  const itimerspec when{{}, {delay.count() / 1'000'000, delay.count() % 1'000'000 * 1000 + 1}};
  ASSERT_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
  ASSERT_EQ(timer_settime(timer, 0, &when, nullptr), 0);
}

/// Runs `tasks` numbered tasks in `lanes` processes, since most of them only wait.
inline void in_lanes(int lanes, int tasks, const std::function<void(int)>& task) {
  const auto next = shared<std::atomic<int>>();
  const auto lane = [&](const Config& /*unused*/) {
    for (int mine = (*next)++; mine < tasks && !testing::Test::HasFailure(); mine = (*next)++) task(mine);
  };
  expect_ranks_pass(lanes, lane, std::chrono::seconds(120 + tasks));
}

inline int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : otherwise;
}

/// DICTCOMM_TEST_ROUNDS sets how many, and DICTCOMM_TEST_SEED the first seed.
inline void seeded_rounds(int lanes, const std::function<void(Random&)>& round) {
  in_lanes(lanes, setting("DICTCOMM_TEST_ROUNDS", 30), [&](int number) {
    const int seed = setting("DICTCOMM_TEST_SEED", 0) + number;
    Random random(seed);
    const Route& route = kRoutes[random.below(kRoutes.size())];
    SCOPED_TRACE(testing::Message() << "seed " << seed << " over " << route.name);
    route.choose();
    round(random);
  });
}

enum class Work { barrier, small_reduce, gather, broadcast, reduce_in_place };

/// One rank's calls, on a buffer of its own whose contents differ from rank to rank and from step to step.
class Worker {
 public:
  Worker(Communicator& comm, std::size_t elements) : comm_(comm), buffer_(elements) {}

  /// Makes one call and checks its result. `on_entry` runs just before the call.
  void step(Work work, const std::string& label = "", Timeout timeout = {},
            const std::function<void()>& on_entry = {}) {
    const int size = comm_.size(), base = ++steps_ * 16, sum = size * base + size * (size - 1) / 2;
    std::ranges::fill(buffer_, base + comm_.rank());
    Dict dict{{"t", Tensor::view(static_cast<void*>(buffer_.data()), DType::i32, {buffer_.size()})}};
    if (on_entry) on_entry();
    if (work == Work::barrier) {
      comm_.barrier({.label = label, .timeout = timeout});
    } else if (work == Work::small_reduce) {
      EXPECT_IDENTICAL(comm_.all_reduce(base + comm_.rank(), {.label = label, .timeout = timeout}), sum);
    } else if (work == Work::gather) {
      const std::vector<Dict> all = comm_.all_gather(dict, {.label = label, .timeout = timeout});
      for (int rank = 0; rank < size; ++rank) EXPECT_TRUE(holds(all.at(rank), base + rank)) << "from rank " << rank;
    } else if (work == Work::broadcast) {
      EXPECT_TRUE(holds(comm_.broadcast(dict, 0, {.label = label, .timeout = timeout}), base));
    } else {
      comm_.all_reduce_in_place(dict, {.label = label, .timeout = timeout});
      EXPECT_TRUE(holds(dict, sum));
    }
  }

  /// As a program does that reuses its memory once a call has thrown.
  void overwrite() { std::ranges::fill(buffer_, -1); }
  bool is_still_overwritten() const { return holds(buffer_, -1); }

 private:
  bool holds(std::span<const std::int32_t> data, int value) const {
    return data.size() == buffer_.size() && data[0] == value &&
           std::memcmp(data.data(), data.data() + 1, data.size_bytes() - sizeof data[0]) == 0;
  }
  bool holds(const Dict& dict, int value) const { return holds(dict.at("t").as<Tensor>().data<std::int32_t>(), value); }

  Communicator& comm_;
  std::vector<std::int32_t> buffer_;
  int steps_ = 0;
};

/// The error has this code and these words, and blames `culprit` alone.
inline void expect_blame(const std::optional<Error>& error, Errc code, int culprit,
                         std::vector<std::string> words = {}) {
  words.push_back("rank " + std::to_string(culprit));
  EXPECT_TRUE(is_error(error, code, words));
  if (error) {
    EXPECT_EQ(error->ranks(), std::vector{culprit}) << error->what();
  }
}

/// Every rank returned with its expectations met, except that `victim` ended by this signal or exit code.
inline void expect_ends(const std::vector<Outcome>& outcomes, int victim, int signal, int exit_code = 0) {
  for (int rank = 0; rank < std::ssize(outcomes); ++rank) {
    const Outcome& outcome = outcomes[rank];
    if (outcome.error) ADD_FAILURE() << "rank " << rank << " threw: " << outcome.error->what();
    EXPECT_EQ(outcome.signal, rank == victim ? signal : 0) << "rank " << rank;
    EXPECT_EQ(outcome.exit_code, rank == victim ? exit_code : 0) << "rank " << rank;
  }
}

/// Lets a stopped rank go on once all others have thrown and reused their memory, which must then stay as it is.
struct Stoppage {
  std::atomic<pid_t> victim;
  std::atomic<int> thrown;

  void after_error(Worker& worker, int size) {
    worker.overwrite();
    if (++thrown == size - 1) kill(victim, SIGCONT);
    await([&] { return thrown == size; });
    EXPECT_TRUE(worker.is_still_overwritten());
  }
};

/// Kills this process `delay` after connect() has started its `threads`th thread. The first is UCX's, which comes once
/// all ranks have met; the second serves the control links.
[[noreturn]] inline void die_while_connecting(const Config& config, int threads, microseconds delay,
                                              int signal = SIGKILL) {
  const auto count = [] {
    struct stat tasks {};
    stat("/proc/self/task", &tasks);
    return static_cast<int>(tasks.st_nlink);
  };
  std::atomic<bool> is_counting = false, is_connected = false;
  std::thread killer([&] {
    const int before = count();
    is_counting = true;
    await([&] { return is_connected || count() >= before + threads; }, microseconds(100));
    std::this_thread::sleep_for(delay);
    kill(getpid(), signal);
  });
  await([&] { return is_counting.load(); });
  const Communicator comm = Communicator::connect(config);
  is_connected = true;
  killer.join();
  std::abort();
}

/// For the other ranks, which hear of it from the rendezvous or from the control links.
inline void expect_death_while_connecting(const Config& config, int victim) {
  const auto error = error_from([&] { Communicator::connect(config).barrier(); });
  expect_blame(error, error && error->code() == Errc::bootstrap ? Errc::bootstrap : Errc::peer_failed, victim);
}

}  // namespace dictcomm::test
