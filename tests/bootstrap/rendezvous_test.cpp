// The protocol: whom rank 0 admits, what ranks gather, and whom they blame.
#include "tests/bootstrap/site.hpp"

namespace dictcomm::detail::rendezvous {
namespace {

INSTANTIATE_TEST_SUITE_P(Over, Rendezvous, ::testing::Values("local", "tcp"), [](auto& each) { return each.param; });

TEST_P(Rendezvous, GathersUnevenPartsAtAnySize) {
  for (const int size : {1, 2, 3, 5, 12, 100}) expect_job(size, [&](int number) { return rank(number, size); });
}

TEST_P(Rendezvous, GathersPartsLargerThanSocketBuffers) {
  expect_job(3, [&](int number) { return rank_process(gathers(site().config(number, 3), 0, 1 << 20)); });
}

TEST_P(Rendezvous, KeepsManyMeetingsAtOnePointApartAndLeaksNoDescriptor) {
  expect_job(4, [&](int number) {
    return rank_process([&, number] {
      const auto open_descriptors = [] {
        int count = 0;
        for (int fd = 0; fd < 1024; ++fd) count += fcntl(fd, F_GETFD) >= 0 ? 1 : 0;
        return count;
      };
      const int before = open_descriptors();
      std::deque<std::unique_ptr<Bootstrap>> held;
      for (int round = 0; round < 100; ++round) {
        held.push_back(meet(site().config(number, 4)));
        if (round % 7 == number) std::this_thread::sleep_for(1ms);
        if (round % 2 == 0) check_gather(*held.front(), round);
        if (held.size() == 3) held.pop_front();
      }
      held.clear();
      return open_descriptors() == before ? fmt::format("{}/4", number) : "leaked";
    });
  });
}

TEST_P(Rendezvous, SocketsAreClosedOnExec) {
  expect_job(2, [&](int number) {
    return rank_process([&, number] {
      const auto inheritable = [] {
        int count = 0;
        for (int fd = 0; fd < 1024; ++fd) count += fcntl(fd, F_GETFD) == 0 ? 1 : 0;
        return count;
      };
      const int before = inheritable();
      const auto peers = meet(site().config(number, 2));
      return inheritable() == before ? fmt::format("{}/2", number) : "inheritable";
    });
  });
}

TEST_P(Rendezvous, SurvivesStrayAndSilentConnections) {
  Child hub(rank(0, 2));
  std::vector<Socket> strays(200);
  for (Socket& stray : strays) stray = site().call();
  site().call();
  const Bytes hello = encode_message(Hello{1, 2, 1, "ours"});
  strays.emplace_back(site().call()).send(std::span(hello).first(hello.size() - 1), soon());
  const std::pair<Bytes, const char*> unwelcome[] = {
      {Bytes(100, std::byte{'G'}), "does not speak"},
      {of_version_99(Hello{1, 2, 1, "ours"}), "version 99"},
      {encode_message(Part{}), "did not begin with a greeting"},
      {encode_message(Hello{1, 2, 1, std::string(2000, 't')}), "over the limit"},
      {encode_message(Hello{0, 2, 1, "ours"}), "already joined as rank 0"},
      {encode_message(Hello{2, 2, 1, "ours"}), "no rank 2"}};
  for (const auto& [bytes, reason] : unwelcome) {
    Socket link = site().call();
    link.send(bytes, soon());
    EXPECT_CONTAINS(std::get<Failure>(next_message(link)).text, reason);
  }
  EXPECT_EQ(Child(rank(1, 2)).output(), "1/2");
  EXPECT_EQ(hub.output(), "0/2");
}

TEST_P(Rendezvous, RefusesAnotherTokenOrSizeAndGoesOn) {
  Child hub(rank(0, 2));
  for (const char* token : {"", "our", "ourz", "ours2"}) {
    EXPECT_CONTAINS(Child(rank(1, 2, 30s, token)).output(), "refused this process (rank 1 of 2) because its token");
  }
  EXPECT_CONTAINS(Child(rank(1, 3)).output(), "its world size is 3 but rank 0's is 2");
  EXPECT_EQ(Child(rank(1, 2)).output(), "1/2");
  EXPECT_EQ(hub.output(), "0/2");
}

TEST_P(Rendezvous, RefusesADuplicateRankAndKeepsTheFirst) {
  Child hub(rank(0, 3));
  Socket first = join_as(site(), 1, 3);
  EXPECT_CONTAINS(Child(rank(1, 3)).output(), "another process has already joined as rank 1");
  EXPECT_CONTAINS(Child(rank(0, 3)).output(), "bootstrap [0] rank 0 cannot listen on " + site().text());
  const Child last(rank(2, 3));
  EXPECT_TRUE(std::holds_alternative<Part>(next_message(first)));
}

TEST_P(Rendezvous, EveryRankLearnsWhoNeverArrivedWhenTheFirstRunsOutOfTime) {
  Child hub(rank(0, 6, 1h));
  Socket patient = join_as(site(), 4, 6);
  Child(rank(1, 6, 30s, "theirs")).output();
  const Stopwatch stopwatch;
  Child hasty(rank(2, 6, 300ms));
  const std::string expected = "ranks 1, 3, 5 never arrived at " + site().text();
  EXPECT_CONTAINS(hub.output(), "bootstrap [1 3 5] " + expected);
  EXPECT_TRUE(stopwatch.is_at(300ms));
  EXPECT_CONTAINS(hub.output(), "refused a connection because its token");
  EXPECT_EQ(hasty.output(), hub.output());
  EXPECT_CONTAINS(std::get<Failure>(next_message(patient)).text, expected);
}

TEST_P(Rendezvous, AnAbsentRankZeroIsNamedWithWhatWasTried) {
  const Stopwatch stopwatch;
  const std::string output = Child(rank(1, 2, 50ms)).output();
  EXPECT_TRUE(stopwatch.is_at(50ms));
  EXPECT_CONTAINS(output, "bootstrap [0] rank 0 at " + site().text() + " could not be reached");
  EXPECT_CONTAINS(output, "tried " + site().text() + " (Connection refused)");
}

TEST_P(Rendezvous, SurvivorsNameARankThatDiesDuringStartUp) {
  for (const int victim : {0, 2}) {
    std::deque<Child> ranks;
    for (int number = 0; number < 3; ++number) {
      ranks.emplace_back(rank_process([&] {
        const auto peers = meet(site().config(number, 3));
        if (number == victim) raise(SIGKILL);
        check_gather(*peers, 1, 1 << 20);  // large, so that it is still being sent when the other end closes
        return "gathered";
      }));
    }
    for (const int survivor : {1, 2 - victim}) {
      EXPECT_CONTAINS(ranks[survivor].output(), fmt::format("bootstrap [{0}] rank {0} ", victim));
      EXPECT_CONTAINS(ranks[survivor].output(), "left during start-up");
    }
  }
}

TEST_P(Rendezvous, ARankThatLeavesEndsTheWaitForOthers) {
  Child hub(rank(0, 3, 1h));
  join_as(site(), 1, 3);
  EXPECT_EQ(hub.output(), "bootstrap [1] rank 1 left during start-up");
}

TEST_P(Rendezvous, ASilentRankIsNamedAtTheDeadline) {
  Child hub(rank(0, 3));
  const Socket silent = join_as(site(), 1, 3);
  const Stopwatch stopwatch;
  Child waiting(rank(2, 3, 300ms));
  EXPECT_CONTAINS(hub.output(), "bootstrap [1] rank 1 arrived, but then fell silent");
  EXPECT_TRUE(stopwatch.is_at(300ms));
  EXPECT_EQ(waiting.output(), hub.output());
}

TEST_P(Rendezvous, ARankCopesWithWhateverListensInRankZerosPlace) {
  const Socket listener = Socket::listen(site().address());
  const std::pair<Bytes, const char*> answers[] = {{Bytes(20, std::byte{'H'}), "does not speak"},
                                                   {of_version_99(Failure{}), "version 99"},
                                                   {encode_message(Part{}), "out of turn"}};
  for (const auto& [bytes, reason] : answers) {
    Child spoke(rank(1, 2));
    answer_call(listener);  // hanging up without an answer makes it call again
    const Socket link = answer_call(listener);
    link.send(bytes, soon());
    EXPECT_CONTAINS(spoke.output(), reason);
  }
  EXPECT_CONTAINS(Child(rank(1, 2, 10ms)).output(), "connected, but got no answer");
}

}  // namespace
}  // namespace dictcomm::detail::rendezvous
