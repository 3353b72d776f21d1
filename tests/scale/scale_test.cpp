// Limits, many ranks, many calls and large dicts. Times are printed and never judged.
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <bit>
#include <chrono>
#include <cstdio>
#include <fstream>

#include "bench/workloads.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/processes.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;
using bench::kKiB;
using bench::kMiB;
using Clock = std::chrono::steady_clock;

#ifdef DICTCOMM_SANITIZED
constexpr bool kSanitized = true;  // sanitizers map terabytes, and hold on to freed memory
#else
constexpr bool kSanitized = false;
#endif

double ms_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

/// A line of /proc/self/status, such as "VmRSS:", in bytes.
std::size_t memory(const std::string& name) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(name)) return std::stoul(line.substr(name.size())) * kKiB;
  }
  throw std::runtime_error("the kernel does not report " + name);
}

/// Runs the ranks, and gives the largest number that any returned.
std::size_t largest_of(int size, const std::function<std::size_t(Config)>& body, std::chrono::seconds limit = 60s) {
  const std::size_t bytes = size * sizeof(std::size_t);
  void* shared = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::bad_alloc();
  auto* numbers = static_cast<std::size_t*>(shared);
  expect_ranks_pass(
      size, [&](const Config& config) { numbers[config.rank.value_or(0)] = body(config); }, limit);
  const std::size_t largest = *std::max_element(numbers, numbers + size);
  munmap(shared, bytes);
  return largest;
}

// Rank 1 gives a dict that no rank has the room to copy. Running out of memory would not name the limit.
void expect_refusal(const std::function<Dict()>& make, const std::string& limit, bool can_be_reduced = true) {
  expect_ranks_pass(3, [&](Config config) {
    config.max_entries = 1000;
    config.max_bytes = kMiB;
    Communicator comm = Communicator::connect(config);
    const Dict dict = comm.rank() == 1 ? make() : Dict{};
    comm.barrier();
    if (!kSanitized) {
      const rlim_t cap = memory("VmSize:") + 4 * kMiB;
      const rlimit both{cap, cap};
      ASSERT_EQ(setrlimit(RLIMIT_AS, &both), 0);
      ASSERT_THROW((void)Tensor::empty(DType::u8, {8 << 20}), std::bad_alloc);
    }
    const Clock::time_point start = Clock::now();
    EXPECT_ERROR(comm.all_gather(dict), Errc::limit_exceeded, limit, "rank 1");
    if (can_be_reduced) {
      EXPECT_ERROR(comm.all_reduce(dict), Errc::limit_exceeded, limit, "rank 1");
    }
    if (comm.rank() == 0) std::printf("%s: refused in %.2f ms\n", limit.c_str(), ms_since(start));
    EXPECT_IDENTICAL(comm.all_reduce(1), 3);
  });
}

Dict numbers(std::size_t count) {
  Dict dict;
  for (std::size_t i = 0; i < count; ++i) dict["metric/" + std::to_string(i)] = 1.0;
  return dict;
}

Dict floats(std::size_t bytes) { return {{"t", Tensor::from(std::vector<float>(bytes / sizeof(float), 1))}}; }

TEST(UnderAMemoryCap, TooDeepIsRefused) {
  const auto nested = [] {
    Dict dict = floats(32 * kMiB);
    for (int depth = 0; depth < 1000; ++depth) {
      Dict outer;
      outer["next"] = std::move(dict);
      dict = std::move(outer);
    }
    return dict;
  };
  expect_refusal(nested, "max_depth");
}

TEST(UnderAMemoryCap, TooManyEntriesAreRefused) {
  const auto long_list = [] {
    Dict dict;
    dict["list"] = List(1'000'000, 1.0);
    return dict;
  };
  expect_refusal(long_list, "max_entries");
  expect_refusal([] { return numbers(kSanitized ? 2000 : 300'000); }, "max_entries");
}

TEST(UnderAMemoryCap, TooManyBytesAreRefused) {
  static constexpr float kOne = 1;
  expect_refusal([] { return floats(32 * kMiB); }, "max_bytes");
  expect_refusal([] { return Dict{{"t", Tensor::view(&kOne, DType::f32, {1LL << 40}, {0})}}; }, "max_bytes");
  expect_refusal([] { return Dict{{"blob", Bytes(32 * kMiB)}}; }, "max_bytes", false);
}

/// Checks every result, and that a call takes one message for each doubling of `size`, a power of two.
/// Gives the most bytes that a rank sent in a call with known keys.
std::size_t run_ragged(int size, int steps) {
  const auto rank_body = [=, launch = Clock::now()](const Config& config) {
    setenv("DICTCOMM_DIRECT_RANKS", "1", 1);
    Communicator comm = Communicator::connect(config);
    comm.barrier();
    const double start_up = ms_since(launch);
    const std::uint64_t doublings = std::countr_zero(static_cast<unsigned>(size));
    std::size_t most_bytes = 0;
    for (int step = 0; step < steps; ++step) {
      Dict losses;
      for (int i = 0; i < bench::kLossCount; ++i) {
        // The first call announces the keys, and the second shows the size of a whole dict.
        if ((bench::held_losses(step > 1, comm.rank(), step) >> i & 1) != 0)
          losses[bench::loss_key(i)] = bench::loss_value(i, comm.rank(), step);
      }
      const Stats before = comm.stats();
      const Reduced sums = comm.all_reduce(losses);
      const Stats after = comm.stats();
      for (int i = 0; i < bench::kLossCount; ++i) {
        const bench::LossSum expected = bench::expected_loss(i, step > 1, size, step);
        EXPECT_EQ(sums.count(bench::loss_key(i)), expected.holders);
        if (expected.holders == 0) continue;
        EXPECT_IDENTICAL(sums.values.at(bench::loss_key(i)), expected.value);
      }
      if (step == 0) continue;
      EXPECT_EQ(after.messages_sent - before.messages_sent, doublings);
      most_bytes = std::max(most_bytes, after.bytes_sent - before.bytes_sent);
    }
    if (comm.rank() == 0) {
      std::printf("%d ranks: started in %.0f ms; a call sends %zu messages, %zu bytes in all\n", size, start_up,
                  doublings, most_bytes);
    }
    return most_bytes;
  };
  return largest_of(size, rank_body, 600s);
}

// The first message of a call is a rank's own. Each later one must cost what the second does at 4 ranks.
void expect_ragged_scales_to(int size) {
  const std::size_t first = run_ragged(2, 20);
  const std::size_t later = run_ragged(4, 20) - first;
  EXPECT_EQ(run_ragged(size, 20), first + (std::countr_zero(static_cast<unsigned>(size)) - 1) * later);
}

TEST(ManyRanks, RaggedAt16Ranks) { expect_ragged_scales_to(16); }
TEST(Soak, RaggedAt64Ranks) { expect_ragged_scales_to(64); }
TEST(Soak, RaggedAt256Ranks) { expect_ragged_scales_to(256); }

void expect_flat_memory(int calls, const char* table_slots) {
  const auto rank_body = [=](const Config& config) {
    if (table_slots != nullptr) setenv("DICTCOMM_KEY_TABLE_SLOTS", table_slots, 1);
    Communicator comm = Communicator::connect(config);
    std::size_t early_peak = 0;
    for (int call = 0; call < calls; ++call) {
      if (call == calls / 4) early_peak = memory("VmHWM:");
      const std::string key = std::string(100, 'k') + std::to_string(call);
      const Reduced sums =
          comm.all_reduce({{key, call}, {"steady", 1}, {"samples", Dict{{2 * call + comm.rank(), 1}}}});
      ASSERT_EQ(sums.values.at(key), Value(2 * call));
      ASSERT_EQ(sums.values.at("samples").as<Dict>().size(), 2U);
    }
    const std::size_t peak = memory("VmHWM:");
    std::printf("rank %d: peak %zu KiB after %d calls, %zu KiB after %d\n", comm.rank(), early_peak / kKiB, calls / 4,
                peak / kKiB, calls);
    if (kSanitized) return;
    EXPECT_LE(peak, early_peak + kMiB);
  };
  expect_ranks_pass(2, rank_body, 1200s);
}

// Kept, the keys of the last three quarters would take several MiB.
TEST(ManyCalls, NewKeysKeepMemoryFlat) { expect_flat_memory(kSanitized ? 400 : 6000, "256"); }
TEST(Soak, AMillionCallsWithNewKeys) { expect_flat_memory(1'000'000, nullptr); }

/// How far two calls take a rank's memory past that of its input.
std::size_t memory_of_calls(Dict (*make)(std::size_t), std::size_t amount, bool gathers) {
  return largest_of(2, [=](const Config& config) {
    Communicator comm = Communicator::connect(config);
    const Dict dict = make(amount);
    malloc_trim(0);
    EXPECT_TRUE(std::ofstream("/proc/self/clear_refs") << "5" << std::flush) << "cannot reset the peak";
    const std::size_t before = memory("VmRSS:");
    for (int call = 0; call < 2; ++call) {
      EXPECT_EQ(gathers ? comm.all_gather(dict).at(1).size() : comm.all_reduce(dict).values.size(), dict.size());
    }
    return memory("VmHWM:") - before;
  });
}

void expect_linear_memory(Dict (*make)(std::size_t), std::size_t amount) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer's memory would be measured";
  for (const bool gathers : {false, true}) {
    const std::size_t small = memory_of_calls(make, amount, gathers);
    const std::size_t large = memory_of_calls(make, 10 * amount, gathers);
    std::printf("%s: %zu KiB for %zu, %zu KiB for ten times that\n", gathers ? "all_gather" : "all_reduce",
                small / kKiB, amount, large / kKiB);
    EXPECT_LE(large, 12 * small);
  }
}

TEST(TenTimes, TheKeysTakeAtMostTwelveTimesTheMemory) { expect_linear_memory(numbers, 20'000); }
TEST(TenTimes, TheBytesTakeAtMostTwelveTimesTheMemory) { expect_linear_memory(floats, 8 * kMiB); }

}  // namespace
}  // namespace dictcomm::test
