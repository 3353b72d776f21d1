// The control links alone, with ranks as threads of one process, so that ThreadSanitizer sees all sides.
#include "transports/control/watch.hpp"

#include <barrier>
#include <functional>

#include <gtest/gtest.h>

namespace dictcomm::detail {
namespace {

using namespace std::chrono_literals;

constexpr int kRanks = 6;

struct Table {
  std::barrier<> all{kRanks};
  std::vector<Bytes> parts{kRanks};
};

class ThreadBootstrap final : public Bootstrap {
 public:
  ThreadBootstrap(Table& table, int rank) : table_(table), rank_(rank) {}
  int rank() const override { return rank_; }
  int size() const override { return kRanks; }
  std::vector<Bytes> all_gather(std::span<const std::byte> mine) override {
    table_.parts[rank_].assign(mine.begin(), mine.end());
    table_.all.arrive_and_wait();
    std::vector<Bytes> parts = table_.parts;
    table_.all.arrive_and_wait();
    return parts;
  }

 private:
  Table& table_;
  int rank_;
};

/// Each rank has completed call 1 when `body` starts. Its last argument waits for all ranks.
void with_watches(const std::function<void(int, std::optional<Watch>&, const std::function<void()>&)>& body) {
  Table table;
  std::vector<std::string> names(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) names[rank] = "rank " + std::to_string(rank);
  std::vector<std::jthread> threads(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      ThreadBootstrap bootstrap(table, rank);
      std::optional<Watch> watch(std::in_place, bootstrap, std::vector<int>(kRanks), names, Watch::Clock::now() + 30s);
      watch->complete(1);
      body(rank, watch, [&table] { table.all.arrive_and_wait(); });
    });
  }
}

bool soon(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 20'000 && !condition(); ++tries) std::this_thread::sleep_for(1ms);
  return condition();
}

void expect_failure(const Watch& watch, Errc code, int rank, const std::string& words) {
  ASSERT_TRUE(soon([&] { return watch.has_failure(); }));
  const Error error = watch.failure();
  EXPECT_EQ(error.code(), code);
  EXPECT_EQ(error.ranks(), std::vector{rank});
  EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
}

TEST(Watch, AGoodbyeFailsOnlyLaterCalls) {
  with_watches([](int rank, std::optional<Watch>& watch, const auto& meet) {
    watch->enter(2);
    if (rank == 0) {
      watch->complete(2);
      watch.reset();
    } else {
      EXPECT_TRUE(soon([&] { return watch->has_lost_a_rank(); }));
      EXPECT_FALSE(watch->has_failure() || watch->has_withdrawal());
      watch->complete(2);
      watch->enter(3);
      expect_failure(*watch, Errc::peer_failed, 0, "without making this call");
    }
    meet();
  });
}

TEST(Watch, TheFirstCauseArrivesBeforeItsConsequences) {
  with_watches([](int rank, std::optional<Watch>& watch, const auto& /*meet*/) {
    if (rank == 4) return watch->leave(Error(Errc::peer_aborted, "bad batch", {4}));
    watch->enter(2);
    expect_failure(*watch, Errc::peer_aborted, 4, "bad batch");
  });
}

TEST(Watch, AllHearOfARankThatGivesUpInsideACall) {
  with_watches([](int rank, std::optional<Watch>& watch, const auto& meet) {
    watch->enter(2);
    if (rank == 1) watch->leave(Error(Errc::timeout, "too slow", {5}));
    EXPECT_TRUE(soon([&] { return watch->has_withdrawal(); }));
    expect_failure(*watch, Errc::timeout, 5, "too slow");
    meet();
  });
}

TEST(Watch, AllMayAskAtOnceWhereTheOthersAre) {
  with_watches([](int rank, std::optional<Watch>& watch, const auto& meet) {
    watch->enter(10 + rank);
    watch->set_waiting(rank % 2 == 0);
    const auto asked = Watch::Clock::now();
    meet();
    watch->ask();
    for (int peer = 0; peer < kRanks; ++peer) {
      if (peer == rank) continue;
      EXPECT_TRUE(soon([&] {
        const auto status = watch->statuses(asked)[peer];
        return status && status->entered == 10U + peer && status->is_waiting == (peer % 2 == 0);
      }));
    }
    meet();
  });
}

TEST(Watch, TwoThreadsMayLeaveAtOnce) {
  with_watches([](int rank, std::optional<Watch>& watch, const std::function<void()>& all) {
    const auto leave = [&watch, rank] { watch->leave(Error(Errc::peer_aborted, "gone", {rank})); };
    if (rank == 0) {
      const std::jthread other(leave);
      leave();
    } else {
      watch->enter(2);
      expect_failure(*watch, Errc::peer_aborted, 0, "gone");
    }
    all();
  });
}

}  // namespace
}  // namespace dictcomm::detail
