// The places and ways in which ranks find each other.
#include <fstream>

#include "tests/bootstrap/site.hpp"

namespace dictcomm::detail::rendezvous {
namespace {

constexpr uid_t kNobody = 65534;

TEST(Meeting, ALocalSocketIsForOneUserOnBothSides) {
  if (Child([] { return setuid(kNobody) == 0 && setuid(0) != 0 ? "changed" : ""; }).output().empty() ||
      geteuid() == kNobody) {
    GTEST_SKIP() << "only root can start a process of another user";
  }
  const Site site("local");
  const auto as_nobody = [](const Body& body) { return [=] { return setuid(kNobody) == 0 ? body() : "no setuid"; }; };
  Child hub(rank_process(gathers(site.config(0, 2))));
  EXPECT_CONTAINS(Child(as_nobody(rank_process(gathers(site.config(1, 2))))).output(), "is a process of another user");
  const Body unchecked_call = [&] {
    Socket link = site.call();
    link.send(encode_message(Hello{1, 2, 30'000, "ours"}), soon());
    return std::get<Failure>(next_message(link)).text;
  };
  EXPECT_EQ(Child(as_nobody(unchecked_call)).output(), "it belongs to another user");
  EXPECT_EQ(Child(rank_process(gathers(site.config(1, 2)))).output(), "1/2");
  EXPECT_EQ(hub.output(), "0/2");
}

TEST(Meeting, WorksOverIPv6) {
  std::optional<Site> site;
  try {
    site.emplace("::1");
  } catch (const std::system_error& error) {
    GTEST_SKIP() << "loopback has no IPv6 address: " << error.what();
  }
  expect_job(2, [&](int rank) { return rank_process(gathers(site->config(rank, 2))); });
}

TEST(Meeting, WorksFromMasterAddrAndListensOnlyThere) {
  const Site site("127.0.0.1");
  const auto rank = [&](const char* number) {
    return rank_process(
        gathers({}),
        {{"RANK", number}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "127.0.0.1"}, {"MASTER_PORT", site.port()}});
  };
  Child hub(rank("0"));
  site.call();
  std::ifstream table("/proc/net/tcp");
  const std::string sockets(std::istreambuf_iterator<char>(table), {});
  const std::string listening = fmt::format(":{:04X} 00000000:0000 0A", std::stoi(site.port()));
  EXPECT_CONTAINS(sockets, "0100007F" + listening);
  EXPECT_LACKS(sockets, "00000000" + listening);
  EXPECT_EQ(Child(rank("1")).output(), "1/2");
  EXPECT_EQ(hub.output(), "0/2");
}

Body rank_of_master(const std::string& port, int rank, int salt = 0, Variables variables = {}) {
  variables.insert({{"RANK", std::to_string(rank)},
                    {"WORLD_SIZE", "2"},
                    {"MASTER_ADDR", "127.0.0.1"},
                    {"MASTER_PORT", port},
                    {"DICTCOMM_CONNECT_TIMEOUT", "20s"}});
  return rank_process(gathers({}, salt), variables);
}

TEST(Meeting, WorksWhateverHoldsMasterPort) {
  enum class Holder { silent, hangs_up, talks };  // torch's store is either of the first two
  for (const Holder holder : {Holder::silent, Holder::hangs_up, Holder::talks}) {
    const Site site("127.0.0.1");
    const Socket listener = Socket::listen(site.address());
    Child spoke(rank_of_master(site.port(), 1));
    Socket call = answer_call(listener);
    if (holder == Holder::talks) call.send(Bytes(20, std::byte{'H'}), soon());
    if (holder == Holder::hangs_up) call = {};
    ASSERT_EQ(Child(rank_of_master(site.port(), 0)).output(), "0/2");
    EXPECT_EQ(spoke.output(), "1/2");
  }
}

TEST(Meeting, UnderTorchrunLeavesMasterPortAlone) {
  const Site site("127.0.0.1");
  const Socket store = Socket::listen(site.address());
  expect_job(2, [&](int rank) { return rank_of_master(site.port(), rank, 0, {{"TORCHELASTIC_RUN_ID", "none"}}); });
  EXPECT_FALSE(store.accept());
}

TEST(Meeting, ASecondJobWithTheSameMasterPortIsRefused) {
  const Site site("127.0.0.1");
  Child hub(rank_of_master(site.port(), 0));
  Socket link = site.call();
  link.send(encode_message(Part{}), soon());
  next_message(link);  // so it holds all its ports
  EXPECT_CONTAINS(Child(rank_of_master(site.port(), 0)).output(), "rank 0 cannot listen on " + site.text());
  EXPECT_EQ(Child(rank_of_master(site.port(), 1)).output(), "1/2");
  EXPECT_EQ(hub.output(), "0/2");
}

TEST(Meeting, ASparePortAdmitsNoRankOfAJobThatMeetsThere) {
  const Site site("127.0.0.1");
  const Socket store = Socket::listen(site.address());
  Child hub(rank_of_master(site.port(), 0));
  const std::string spare = fmt::format("127.0.0.1:{}", 61000 + std::stoi(site.port()) % 4536);
  std::string stranger;
  for (int tries = 0; tries < 50 && stranger.find("no answer") == std::string::npos; ++tries) {
    stranger = Child(rank_process(gathers({.rank = 1, .size = 2, .rendezvous = spare, .timeout = 100ms}))).output();
  }
  ASSERT_NE(stranger.find("connected, but got no answer"), std::string::npos) << stranger;
  EXPECT_EQ(Child(rank_of_master(site.port(), 1)).output(), "1/2");
  EXPECT_EQ(hub.output(), "0/2");
}

TEST(Meeting, TwoJobsThatStartAtOnceKeepTheirOwnRanks) {
  std::deque<Child> ranks;
  for (int i = 0; i < 8; ++i) {
    const int job = i % 2;
    ranks.emplace_back(rank_process(gathers({}, job), {{"OMPI_COMM_WORLD_RANK", std::to_string(i / 2)},
                                                       {"OMPI_COMM_WORLD_SIZE", "4"},
                                                       {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"},
                                                       {"PMIX_NAMESPACE", fmt::format("test-{}@{}", getpid(), job)}}));
  }
  for (int i = 0; i < 8; ++i) EXPECT_EQ(ranks[i].output(), fmt::format("{}/4", i / 2));
}

TEST(Meeting, AloneGathersItsOwnPart) { EXPECT_EQ(Child(rank_process(gathers({}))).output(), "0/1"); }

TEST(Meeting, UsesTheCallersAllGatherAndChecksIt) {
  const auto outcome = [](const std::function<void(std::vector<Bytes>&)>& spoil) {
    const auto gather = [spoil, salt = -1](std::span<const std::byte> mine) mutable {
      if (salt == -1) return ++salt, std::vector<Bytes>(3, Bytes(mine.begin(), mine.end()));  // the versions
      std::vector<Bytes> parts{part_of(0, salt, 5), Bytes(mine.begin(), mine.end()), part_of(2, salt, 5)};
      ++salt;
      spoil(parts);
      return parts;
    };
    return Child(rank_process(gathers({.rank = 1, .size = 3, .all_gather_bytes = gather}))).output();
  };
  EXPECT_EQ(outcome([](auto&) {}), "1/3");
  EXPECT_CONTAINS(outcome([](auto& parts) { parts.pop_back(); }), "returned 2 parts in a world of 3");
  EXPECT_CONTAINS(outcome([](auto& parts) { parts[1].swap(parts[2]); }), "in rank order");
  EXPECT_EQ(outcome([](auto&) { throw std::runtime_error("no route"); }),
            "bootstrap [1] Config::all_gather_bytes on rank 1 threw: no route");
}

TEST(Meeting, ChecksVersionsThroughTheCallersAllGather) {
  // Versions 1 and 2 begin with their settings, and refuse a part that is too short to hold them.
  constexpr std::size_t kOldSettingsBytes = 72;
  Bytes old(kOldSettingsBytes + 100);
  old[0] = std::byte{128};
  const auto outcome = [](const Bytes& theirs) {
    const auto gather = [&](std::span<const std::byte> mine) {
      if (mine.size() >= kOldSettingsBytes) throw std::runtime_error("an old rank would go on");
      std::vector<Bytes> parts(4, Bytes(mine.begin(), mine.end()));
      parts[2] = parts[3] = theirs;
      return parts;
    };
    return Child(rank_process(gathers({.rank = 1, .size = 4, .all_gather_bytes = gather}))).output();
  };
  Bytes later = of_version_99(Admitted{});
  later.resize(6);
  EXPECT_EQ(outcome(later),
            "bootstrap [2 3] the protocol is version 7 on ranks 0-1, but version 99 on ranks 2-3; run the same "
            "dictcomm on all ranks");
  EXPECT_CONTAINS(outcome(old), "bootstrap [2 3] the protocol is version 7 on ranks 0-1, but older or not dictcomm's");
}

TEST(SlowMeeting, WarnsOnceOfWhoIsMissing) {
  const Site site("local");
  for (const auto& [rank, words] :
       {std::pair{0, "still waiting for ranks 1-2"}, {1, "rank 1 has not reached rank 0 yet; tried"}}) {
    Config config = site.config(rank, 3, 1s);
    config.warn_after = 50ms;
    std::vector<std::string> warnings;
    const Stopwatch stopwatch;
    const auto warn = [&](std::string_view text) {
      EXPECT_TRUE(stopwatch.is_at(50ms));
      warnings.emplace_back(text);
    };
    EXPECT_THROW(meet_peers(config, read_settings(config), warn), Error);
    EXPECT_TRUE(stopwatch.is_at(1s));
    ASSERT_EQ(warnings.size(), 1U);
    EXPECT_CONTAINS(warnings[0], words);
  }
}

}  // namespace
}  // namespace dictcomm::detail::rendezvous
