// Start-up in worlds that are too large for all ranks to hang from rank 0.
#include <sys/resource.h>

#include "tests/bootstrap/site.hpp"
#include "transports/bootstrap/seating.hpp"
#include "transports/bootstrap/table.hpp"

namespace dictcomm::detail::rendezvous {
namespace {

// In a world of this size, ranks hang three deep below rank 0.
constexpr int kDeepWorld = 80;

TEST_P(Rendezvous, ALargeWorldNeedsFewDescriptors) {
  expect_job(300, [&](int number) {
    return [&, number] {
      close_range(3, ~0U, 0);
      const rlimit few{160, 160};
      return setrlimit(RLIMIT_NOFILE, &few) == 0 ? rank(number, 300)() : "no limit";
    };
  });
}

TEST_P(Rendezvous, AllOfATreeNameARankThatDiesWhereverItHangs) {
  for (const int victim : {0, 1, 12, kDeepWorld - 1}) {
    std::deque<Child> ranks;
    for (int number = 0; number < kDeepWorld; ++number) {
      ranks.emplace_back(rank_process([&] {
        const auto peers = meet(site().config(number, kDeepWorld));
        check_gather(*peers, 0);
        if (number == victim) raise(SIGKILL);
        check_gather(*peers, 1);
        return "gathered";
      }));
    }
    for (int number = 0; number < kDeepWorld; ++number) {
      if (number == victim) continue;
      EXPECT_CONTAINS(ranks[number].output(), fmt::format("bootstrap [{0}] rank {0} ", victim));
      EXPECT_CONTAINS(ranks[number].output(), "left during start-up");
    }
  }
}

TEST_P(Rendezvous, AllOfATreeLearnWhoNeverArrivedOrFellSilent) {
  constexpr int kOdd = 5;
  for (const bool arrives : {false, true}) {
    std::deque<Child> ranks;
    for (int number = 0; number < kDeepWorld; ++number) {
      ranks.emplace_back(rank_process([&] {
        if (number == kOdd && !arrives) pause();
        const auto peers = meet(site().config(number, kDeepWorld, number == 0 ? 1500ms : 30s));
        if (number == kOdd) pause();
        check_gather(*peers, 0);
        return "gathered";
      }));
    }
    EXPECT_CONTAINS(ranks[0].output(), arrives ? "bootstrap [5] rank 5 arrived, but then fell silent"
                                               : "bootstrap [5] rank 5 never arrived");
    if (arrives) kill(ranks[kOdd].pid(), SIGKILL);  // its children hear nothing through it
    for (int number = 1; number < kDeepWorld; ++number) {
      if (number != kOdd) {
        EXPECT_CONTAINS(ranks[number].output(), "bootstrap [5] rank 5 ");
      }
    }
  }
}

TEST_P(Rendezvous, AllOfATreeBlameAStoppedRankZeroWhoeverRunsOutOfTimeFirst) {
  constexpr int kSize = 20;
  std::deque<Child> ranks;
  for (int number = 0; number < kSize; ++number) {
    ranks.emplace_back(rank_process([&] {
      if (number == kSize - 1) std::this_thread::sleep_for(300ms);  // so that it is no child of rank 0
      const auto peers = meet(site().config(number, kSize, number == kSize - 1 ? 700ms : 2500ms));
      if (number == 0) pause();
      check_gather(*peers, 0);
      return "gathered";
    }));
  }
  for (int number = 1; number < kSize; ++number)
    EXPECT_CONTAINS(ranks[number].output(), "bootstrap [0] rank 0 at " + site().text() + " fell silent");
}

TEST(Seating, EachHostIsEnteredOnceAndNoRankHasManyChildren) {
  constexpr int kSize = 4096, kHosts = 128;
  const Contact contact{{}, {resolve({"name"})[0], numeric_address("10.0.0.1")}};
  Seating seating(0);
  std::vector<int> children(kSize), depths(kSize), entries(kHosts);
  for (int rank = 1; rank < kSize; ++rank) {
    const auto [parent, its] = seating.seat(rank, rank % kHosts, contact);
    ASSERT_LT(parent, rank);
    const bool crosses = parent % kHosts != rank % kHosts;
    EXPECT_LE(entries[rank % kHosts] += crosses ? 1 : 0, 1);
    EXPECT_LE(++children[parent], 2 * kMostChildren);
    EXPECT_LE(depths[rank] = depths[parent] + 1, 5);
    if (parent != 0) {
      EXPECT_EQ(its.addresses, std::vector{contact.addresses[crosses ? 1 : 0]});
    }
  }
}

TEST(Table, RowsThatAreAlikeTakeLittleRoom) {
  std::vector rows(1000, part_of(60, 0, 5));
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i][100] = static_cast<std::byte>(i);
  rows[500].clear();
  rows[700].resize(2 * kMostRepeatedBytes);
  const Bytes packed = pack_table(rows);
  EXPECT_EQ(unpack_table(packed, rows.size()), rows);
  EXPECT_LT(packed.size(), 20 * rows.size());
  EXPECT_THROW(unpack_table(packed, rows.size() - 1), Error);
  EXPECT_THROW(unpack_table(packed, rows.size() + 1), Error);
}

}  // namespace
}  // namespace dictcomm::detail::rendezvous
