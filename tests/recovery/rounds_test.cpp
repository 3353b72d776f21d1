// Training through many random kills.
#include <malloc.h>

#include <bit>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "tests/recovery/survivors.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;
using Weights = std::vector<float>;

constexpr int kMostRanks = 8;

/// It depends on the weights, so a step that is lost, repeated or made with other members changes all later bits.
Weights gradient(const Weights& weights, int original_rank, int step) {
  Weights slopes(weights.size());
  for (std::size_t i = 0; i < slopes.size(); ++i)
    slopes[i] = weights[i] / 1024 + 1 / static_cast<float>(1 + original_rank + 3 * (step % 11) + i % 7);
  return slopes;
}

void descend(Weights& weights, const Weights& sum) {
  std::ranges::transform(weights, sum, weights.begin(), [](float weight, float slope) { return weight - slope / 16; });
}

/// In the order of the tree over the ranks.
Weights serial_sum(const Weights& weights, std::span<const int> members, int step) {
  if (members.size() == 1) return gradient(weights, members[0], step);
  const std::size_t half = std::bit_floor(members.size() - 1);
  Weights sum = serial_sum(weights, members.first(half), step);
  std::ranges::transform(sum, serial_sum(weights, members.subspan(half), step), sum.begin(), std::plus());
  return sum;
}

std::size_t hash_of(const Weights& weights) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(weights.data()), weights.size() * sizeof(float)});
}

/// What a survivor has seen: how many steps had been made as each original rank was lost, or at the end.
struct Report {
  std::array<int, kMostRanks> steps_with;
  std::size_t hash;
  bool operator==(const Report&) const = default;
};

struct Round {
  struct Kill {
    int step;
    microseconds after;
  };

  explicit Round(Random& random) : size(2 + random.below(kMostRanks - 1)), elements(random.one_of({2, 3000, 100'000})) {
    const auto any_kill = [&random] {  // within a step, or as the others regroup
      return Kill{random.below(4),
                  microseconds(random.one_in(3) ? 35'000 + random.below(70'000) : random.below(1 << random.below(12)))};
    };
    const Kill together = any_kill();
    for (int count = 1 + random.below(size - 1); count > 0; --count)
      kills[random.one_in(3) ? 0 : random.below(size)] = random.one_in(2) ? together : any_kill();
  }

  Report train(const Config& config) const {
    Communicator comm = Communicator::connect(config);
    const auto kill = kills.find(comm.rank());
    Report report{};
    Weights weights(elements, 1);
    bool is_doomed = false;
    for (int step = 0, after_the_last = 0; step < 1'000'000 && after_the_last < 3;) {
      if (kill != kills.end() && step >= kill->second.step && !std::exchange(is_doomed, true))
        signal_after(SIGKILL, kill->second.after);
      try {
        Weights slopes = gradient(weights, comm.original_rank(), step);
        Dict dict{{"slopes", Tensor::view(static_cast<void*>(slopes.data()), DType::f32, {slopes.size()})}};
        comm.all_reduce_in_place(dict, {.label = std::to_string(step)});
        comm.commit();
        descend(weights, slopes);
        const Ranks lost = comm.lost();
        for (int rank = 0; rank < size; ++rank) report.steps_with.at(rank) += std::ranges::count(lost, rank) == 0;
        ++step;
        after_the_last += lost.size() == kills.size() ? 1 : 0;
      } catch (const Error& error) {
        if (error.code() != Errc::peer_failed) throw;
        comm = comm.recover();
      }
    }
    report.hash = hash_of(weights);
    return report;
  }

  std::size_t replay(const Report& report) const {
    Weights weights(elements, 1);
    for (int step = 0; step < std::ranges::max(report.steps_with); ++step) {
      Ranks members;
      for (int rank = 0; rank < size; ++rank) {
        if (step < report.steps_with.at(rank)) members.push_back(rank);
      }
      descend(weights, serial_sum(weights, members, step));
    }
    return hash_of(weights);
  }

  int size;
  std::size_t elements;
  std::map<int, Kill> kills;
};

TEST(Rounds, OfKillsLeaveEqualReplicasThatASerialReplayGivesToo) {
  seeded_rounds(4, [](Random& random) {
    const Round round(random);
    const auto reports = shared<std::array<Report, kMostRanks>>();
    Ranks victims;
    for (const auto& [rank, kill] : round.kills) victims.push_back(rank);
    const auto body = [&](Config config) {
      config.timeout = 30s;
      reports->at(config.rank.value_or(0)) = round.train(config);
    };
    expect_killed(run_ranks(round.size, body), victims);
    std::vector<Report> survivors;
    for (int rank = 0; rank < round.size; ++rank) {
      if (!round.kills.contains(rank)) survivors.push_back(reports->at(rank));
    }
    EXPECT_EQ(std::ranges::count(survivors, survivors.at(0)), std::ssize(survivors));
    EXPECT_EQ(survivors[0].hash, round.replay(survivors[0]));
  });
}

struct Holdings {
  static long entries(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }
  static long mapped_kib() {
    long pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    return pages * getpagesize() / 1024;
  }

  long descriptors = entries("/proc/self/fd");
  long threads = entries("/proc/self/task");
  long heap_kib = static_cast<long>(mallinfo2().uordblks + mallinfo2().hblkhd) / 1024;
  long address_space_kib = mapped_kib();
};

// Each kill strikes within a large reduction. The routes stay the same at all sizes, as mailboxes would start at 16.
TEST(Growth, NoneWhileThirtyOfThirtyTwoRanksAreLost) {
  for (const Route& route : {kRoutes[2], kRoutes[4]}) {
    route.choose();
    const auto body = [&route](const Config& config) {
      mallopt(M_ARENA_MAX, 1);  // each thread's would count with 64 MiB
      Communicator comm = Communicator::connect(config);
      std::vector<Holdings> held;
      for (int victim = 0; victim < 30; ++victim) {
        const auto error = error_from([&] {
          Worker worker(comm, 250'000);
          worker.step(Work::reduce_in_place);
          comm.commit();
          held.emplace_back();
          comm.barrier();
          if (comm.original_rank() == victim) signal_after(SIGKILL, microseconds(300 * victim));
          for (int step = 0; step < 100'000; ++step) worker.step(Work::reduce_in_place);
        });
        expect_blame(error, Errc::peer_failed, 0);
        comm = comm.recover();
      }
      expect_members(comm, {30, 31});
      // From the first recovery on, which starts the thread for roll calls.
      for (const Holdings& later : std::span(held).subspan(2)) {
        EXPECT_LE(later.descriptors, held[1].descriptors + 8);  // the links that a rank needs depend on the size
        EXPECT_LE(later.threads, held[1].threads);
        EXPECT_LE(later.heap_kib, held[1].heap_kib + 4096);
        EXPECT_LE(later.address_space_kib, held[1].address_space_kib + 16384);
      }
      EXPECT_LE(held.back().descriptors, held[1].descriptors);
      EXPECT_LE(held.back().heap_kib, held[1].heap_kib);
      for (std::size_t lost = 1; lost < held.size() && comm.rank() == 0; lost += 7) {
        std::printf("%s, %zu lost: %ld descriptors, %ld threads, %ld KiB of heap, %ld KiB mapped\n", route.name, lost,
                    held[lost].descriptors, held[lost].threads, held[lost].heap_kib, held[lost].address_space_kib);
      }
    };
    Ranks victims(30);
    std::iota(victims.begin(), victims.end(), 0);
    expect_killed(run_ranks(32, body, 300s), victims);
  }
}

}  // namespace
}  // namespace dictcomm::test
