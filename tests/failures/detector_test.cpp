// The control links alone, with ranks as threads of one process, so that ThreadSanitizer sees all sides.
#include "transports/membership/socket_detector.hpp"

#include <barrier>
#include <functional>
#include <thread>

#include <gtest/gtest.h>

namespace dictcomm::detail {
namespace {

using namespace std::chrono_literals;

constexpr int kRanks = 6;

using Detector = std::unique_ptr<FailureDetector>;

struct Table {
  std::barrier<> all{kRanks};
  std::vector<Bytes> parts{kRanks};

  std::vector<Bytes> all_gather(int rank, ByteView mine) {
    parts[rank].assign(mine.begin(), mine.end());
    all.arrive_and_wait();
    std::vector<Bytes> copy = parts;
    all.arrive_and_wait();
    return copy;
  }
};

/// Each rank has completed call 1 when `body` starts. Its last argument waits for all ranks.
void with_detectors(const std::function<void(int, Detector&, const std::function<void()>&)>& body) {
  Table table;
  const RankNames names{std::vector<std::string>(kRanks, "a thread")};
  std::vector<std::jthread> threads(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      const auto all_gather = [&](ByteView mine) { return table.all_gather(rank, mine); };
      Detector detector =
          make_socket_detector({rank, std::vector<int>(kRanks), names, all_gather, real_time().now() + 30s}, {});
      detector->complete(1);
      body(rank, detector, [&table] { table.all.arrive_and_wait(); });
    });
  }
}

bool soon(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 20'000 && !condition(); ++tries) std::this_thread::sleep_for(1ms);
  return condition();
}

void expect_failure(FailureDetector& detector, Errc code, int rank, const std::string& words) {
  ASSERT_TRUE(soon([&] { return detector.has_failure(); }));
  const Error error = detector.failure();
  EXPECT_EQ(error.code(), code);
  EXPECT_EQ(error.ranks(), std::vector{rank});
  EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
}

TEST(FailureDetector, AGoodbyeFailsOnlyLaterCalls) {
  with_detectors([](int rank, Detector& detector, const auto& meet) {
    detector->enter(2);
    if (rank == 0) {
      detector->complete(2);
      detector.reset();
    } else {
      EXPECT_TRUE(soon([&] { return detector->has_lost_a_rank(); }));
      EXPECT_FALSE(detector->has_failure() || detector->has_withdrawal());
      detector->complete(2);
      detector->enter(3);
      expect_failure(*detector, Errc::peer_failed, 0, "without making this call");
    }
    meet();
  });
}

/// The protocol with no links, for the test to drive.
class Unlinked final : public FailureDetector {
 public:
  explicit Unlinked(std::mutex& mutex)
      : FailureDetector(0, RankNames(std::vector<std::string>(kRanks, "nobody")), {}, real_time(), mutex) {}

  void lose_link_to(int peer) { lose_link(peer, ""); }
  std::vector<int> dead_in_news() const {
    std::vector<int> dead;
    for (const control::Message& message : news(3)) {
      if (const auto* loss = std::get_if<control::Loss>(&message)) dead.push_back(loss->id);
    }
    return dead;
  }
  void leave(const Error& why) noexcept override {
    Lock held = lock();
    announce_leaving(held, why);
  }

 private:
  Detector branch(const Roster& /*roster*/) const override { return nullptr; }
  void send(const control::Message& /*message*/, const Choice& /*is_for*/) override {}
  void hang_up(const Choice& /*is_for*/, bool /*at_once*/) override {}
  bool has_link_to(int /*peer*/) const override { return false; }
  Reply dial(Lock& /*lock*/, int /*peer*/, std::chrono::milliseconds /*patience*/) override { return Reply::none; }
  void leave_word(Lock& /*lock*/, int /*peer*/, const std::vector<control::Message>& /*messages*/,
                  std::chrono::milliseconds /*patience*/) override {}
  bool start_calling_rolls() override { return false; }
  void wait(Lock& /*lock*/, Time /*until*/) override {}
  void notify() override {}
  void catch_up(Lock& /*lock*/) override {}
};

TEST(FailureDetector, ANeighbourThatHangsUpAfterAGoodbyeHasNotDied) {
  std::mutex mutex;
  Unlinked detector(mutex);
  detector.lose_link_to(2);
  detector.say_goodbye();
  detector.lose_link_to(1);
  EXPECT_EQ(detector.dead_in_news(), std::vector{2});
}

TEST(FailureDetector, TheFirstCauseArrivesBeforeItsConsequences) {
  with_detectors([](int rank, Detector& detector, const auto& /*meet*/) {
    if (rank == 4) return detector->leave(Error(Errc::peer_aborted, "bad batch", {4}));
    detector->enter(2);
    expect_failure(*detector, Errc::peer_aborted, 4, "bad batch");
  });
}

TEST(FailureDetector, AllHearOfARankThatGivesUpInsideACall) {
  with_detectors([](int rank, Detector& detector, const auto& meet) {
    detector->enter(2);
    if (rank == 1) detector->leave(Error(Errc::timeout, "too slow", {5}));
    EXPECT_TRUE(soon([&] { return detector->has_withdrawal(); }));
    expect_failure(*detector, Errc::timeout, 5, "too slow");
    meet();
  });
}

TEST(FailureDetector, ARankHearsThatItIsBlamedThoughItsNeighboursHaveLeft) {
  with_detectors([](int rank, Detector& detector, const auto& meet) {
    detector->enter(2);
    if (rank != 0 && rank != 3) {  // those two have no link
      detector->complete(2);
      detector.reset();
    }
    meet();
    if (rank == 0) {
      EXPECT_TRUE(soon([&] { return detector->has_lost_a_rank(); }));
      detector->leave(Error(Errc::timeout, "too slow", {3}));
    }
    meet();
    if (rank != 3) return;
    EXPECT_TRUE(soon([&] { return detector->has_withdrawal(); }));
    expect_failure(*detector, Errc::timeout, 3, "too slow");
  });
}

TEST(FailureDetector, AllMayAskAtOnceWhereTheOthersAre) {
  with_detectors([](int rank, Detector& detector, const auto& meet) {
    detector->enter(10 + rank);
    detector->set_waiting(rank % 2 == 0);
    const auto asked = real_time().now();
    meet();
    detector->ask();
    for (int peer = 0; peer < kRanks; ++peer) {
      if (peer == rank) continue;
      EXPECT_TRUE(soon([&] {
        const auto status = detector->statuses(asked)[peer];
        return status && status->entered == 10U + peer && status->is_waiting == (peer % 2 == 0);
      }));
    }
    meet();
  });
}

TEST(FailureDetector, TwoThreadsMayLeaveAtOnce) {
  with_detectors([](int rank, Detector& detector, const std::function<void()>& all) {
    const auto leave = [&detector, rank] { detector->leave(Error(Errc::peer_aborted, "gone", {rank})); };
    if (rank == 0) {
      const std::jthread other(leave);
      leave();
    } else {
      detector->enter(2);
      expect_failure(*detector, Errc::peer_aborted, 0, "gone");
    }
    all();
  });
}

}  // namespace
}  // namespace dictcomm::detail
