// How much host memory the library holds on to, and what it does when there is no more.
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <numeric>

#include "tests/support/checks.hpp"
#include "tests/support/processes.hpp"

namespace dictcomm::test {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

std::int64_t mib_in(const char* file, const std::string& field) {
  std::ifstream in(file);
  std::int64_t kib = -1;
  for (std::string word; in >> word;) {
    if (word == field) in >> kib;
  }
  EXPECT_GE(kib, 0) << field;
  return kib / 1024;
}

std::int64_t mapped_mib() { return mib_in("/proc/self/status", "VmSize:"); }

void leave_room_for(std::int64_t mib) {
  const rlimit limit{static_cast<rlim_t>((mapped_mib() + mib) * kMiB), RLIM_INFINITY};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
}

/// Inputs of any size up to 128 MiB, which take no further memory.
class Source {
 public:
  Dict tensor(std::int64_t mib) { return {{"t", Tensor::view(ones_.data(), DType::f32, {mib * kMiB / 4})}}; }
  Dict strided(std::int64_t mib) { return {{"t", Tensor::view(ones_.data(), DType::f32, {mib * kMiB / 4}, {2})}}; }

 private:
  std::vector<float> ones_ = std::vector<float>(32 * kMiB, 1);
};

class Memory : public testing::Test {
 protected:
  void SetUp() override {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "a sanitizer keeps freed memory, and cannot do without more";
#endif
  }

  void gather(Communicator& comm, std::int64_t mib) {
    EXPECT_TRUE(comm.all_gather(source_.tensor(mib)).at(1 - comm.rank()) == source_.tensor(mib));
  }

  Source source_;
};

TEST_F(Memory, ThePoolHoldsWhatItIsAllowedUntilReleased) {
  for (const auto& [variable, field, pooled] :
       {std::tuple("", std::optional<std::uint64_t>(), 64), {" 40 mib ", std::nullopt, 32}, {"1GiB", 0, 0}}) {
    expect_ranks_pass(2, [&, variable = variable, field = field, pooled = pooled](Config config) {
      setenv("DICTCOMM_POOL_BYTES", variable, 1);
      config.pool_bytes = field;
      Communicator comm = Communicator::connect(config);
      const std::int64_t before = mapped_mib();
      gather(comm, 32);
      EXPECT_NEAR(mapped_mib() - before, pooled, 2);
      release_memory();
      EXPECT_NEAR(mapped_mib() - before, 0, 2);
      gather(comm, 32);
    });
  }
}

TEST_F(Memory, NothingStaysPooledAfterTheLastCommunicator) {
  expect_ranks_pass(2, [this](const Config& config) {
    std::optional comm = Communicator::connect(config);
    std::optional group = comm->split(0);
    const std::int64_t before = mapped_mib();
    std::vector<Dict> outlives = comm->all_gather(source_.tensor(30));
    gather(*comm, 40);
    comm.reset();
    EXPECT_GE(mapped_mib() - before, 100);
    group.reset();
    outlives.clear();
    EXPECT_LT(mapped_mib() - before, 10);
  });
}

TEST_F(Memory, IdleBuffersGiveWayBeforeAnAllocationFails) {
  expect_ranks_pass(2, [this](const Config& config) {
    Communicator comm = Communicator::connect(config);
    leave_room_for(150);
    for (const int mib : {10, 20, 30, 40, 50, 60}) gather(comm, mib);
  });
}

TEST_F(Memory, TheyGiveWayToBuffersThatAreNotPooledToo) {
  expect_ranks_pass(1, [this](const Config& config) {
    Communicator comm = Communicator::connect(config);
    const std::string text(40 * kMiB, 'x');
    (void)comm.all_gather(source_.tensor(128));
    leave_room_for(10);
    EXPECT_TRUE(comm.all_gather_object(text).at(0) == text);
  });
}

// A cgroup's limit fails no allocation: it takes back what it may, and then kills.
TEST_F(Memory, TheKernelMayTakeBuffersThatNoLongerFit) {
  expect_ranks_pass(2, [this](const Config& config) {
    Communicator comm = Communicator::connect(config);
    for (int step = 0; step < 2; ++step) gather(comm, 30);
    EXPECT_EQ(mib_in("/proc/self/smaps_rollup", "LazyFree:"), 0);
    gather(comm, 40);
    EXPECT_GE(mib_in("/proc/self/smaps_rollup", "LazyFree:"), 50);
    gather(comm, 30);
  });
}

TEST_F(Memory, ThePoolLeavesMostOfASmallLimitToTheProgram) {
  expect_ranks_pass(2, [this](const Config& config) {
    const rlimit limit{1024 * kMiB, RLIM_INFINITY};
    ASSERT_EQ(setrlimit(RLIMIT_DATA, &limit), 0);
    Communicator comm = Communicator::connect(config);
    const std::int64_t before = mapped_mib();
    for (const int mib : {40, 50, 60, 70}) gather(comm, mib);
    EXPECT_LE(mapped_mib() - before, 260);
  });
}

TEST_F(Memory, RunningOutBeforeDataMovesIsRecoverable) {
  for (const char* mapped_ranks : {"16", "0"}) {
    expect_ranks_pass(2, [&](const Config& config) {
      setenv("DICTCOMM_MAPPED_RANKS", mapped_ranks, 1);
      Communicator comm = Communicator::connect(config);
      if (comm.rank() == 1) leave_room_for(40);
      const bool has_room = comm.rank() == 0;
      Dict large = source_.tensor(64), lacking = has_room ? large : Dict{};
      lacking["n"] = 1;
      if (!has_room) lacking["small"] = Tensor::from({1, 2});
      const Dict before = lacking;
      const std::vector<std::function<void()>> calls{
          [&] { (void)comm.all_gather(large); },
          [&] {
            (void)comm.gather(has_room ? source_.strided(64) : Dict{{"small", 1}}, 1);
          },
          [&] { (void)comm.broadcast(large, 0); },
          [&] {
            (void)comm.scatter({{}, large}, 0);
          },
          [&] {
            (void)comm.all_to_all({{}, large});
          },
          [&] { comm.gather_each(large, 1, [](int /*from*/, const Dict& /*dict*/) {}); },
          [&] { has_room ? comm.send(large, 1) : (void)comm.recv(0); },
          [&] { (void)comm.all_reduce(large); },
          [&] { comm.all_reduce_in_place(lacking, {.missing = Missing::skip}); }};
      for (const auto& call : calls) {
        const std::optional<Error> error = error_from(call);
        ASSERT_TRUE(is_error(error, Errc::limit_exceeded, {"on rank 1, out of memory"}));
        EXPECT_EQ(error.value().ranks(), std::vector{1});
        gather(comm, 4);
      }
      EXPECT_TRUE(lacking == before);
    });
  }
}

TEST_F(Memory, RecoverableErrorsKeepNoCopies) {
  expect_ranks_pass(2, [this](const Config& config) {
    Communicator comm = Communicator::connect(config);
    const std::int64_t before = mapped_mib();
    for (int step = 0; step < 10; ++step)
      EXPECT_ERROR(comm.all_reduce(source_.strided(16 + comm.rank())), Errc::schema_mismatch);
    EXPECT_LT(mapped_mib() - before, 30);
  });
}

/// The most that is resident during `work`, beyond what was before.
std::int64_t peak_mib_of(const std::function<void()>& work) {
  std::ofstream("/proc/self/clear_refs") << 5;
  const std::int64_t before = mib_in("/proc/self/status", "VmRSS:");
  work();
  const std::int64_t peak = mib_in("/proc/self/status", "VmHWM:") - before;
  std::printf("peak: %ld MiB\n", peak);
  return peak;
}

TEST_F(Memory, GatherEachHoldsFewerThanThreePartsOfAnySize) {
  expect_ranks_pass(8, [this](Config config) {
    config.max_bytes = 129 * kMiB;
    Communicator comm = Communicator::connect(config);
    for (const int step : {0, 9}) {
      const auto part = [&](int rank) { return source_.tensor(128 - step * rank); };
      const auto check = [&](int rank, const Dict& dict) { EXPECT_TRUE(dict == part(rank)); };
      EXPECT_LT(peak_mib_of([&] { comm.gather_each(part(comm.rank()), 0, check); }), comm.rank() == 0 ? 3 * 128 : 16);
      release_memory();
    }
  });
}

TEST_F(Memory, ABroadcastInPlaceHoldsNoSecondCopy) {
  for (const char* mapped_ranks : {"16", "0"}) {
    expect_ranks_pass(2, [mapped_ranks](Config config) {
      setenv("DICTCOMM_MAPPED_RANKS", mapped_ranks, 1);
      config.max_bytes = kMiB;
      Communicator comm = Communicator::connect(config);
      std::vector<std::uint64_t> words(256 * kMiB);
      std::iota(words.begin(), words.end(), comm.rank());
      Dict dict{{"w", Tensor::view(words.data(), DType::u64, {words.size()})}};
      EXPECT_LT(peak_mib_of([&] { comm.broadcast_in_place(dict, 1); }), 128);
      std::uint64_t expected = 1;
      EXPECT_TRUE(std::ranges::all_of(words, [&expected](std::uint64_t word) { return word == expected++; }));
    });
  }
}

}  // namespace
}  // namespace dictcomm::test
