// Ranks are real processes, and meet on loopback or on a local socket.
#include "transports/bootstrap/rendezvous.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <deque>
#include <fstream>
#include <system_error>
#include <thread>

#include <dictcomm/error.hpp>

#include "tests/bootstrap/child.hpp"
#include "tests/support/stopwatch.hpp"
#include "transports/bootstrap/seating.hpp"
#include "transports/bootstrap/table.hpp"

namespace dictcomm::detail::rendezvous {
namespace {

using namespace std::chrono_literals;
using test::Stopwatch;
using test_process::Child;
using test_process::Variables;
using Body = std::function<std::string()>;

constexpr uid_t kNobody = 65534;

Socket::TimePoint soon() { return std::chrono::steady_clock::now() + 30s; }

std::unique_ptr<Bootstrap> meet(const Config& config) { return meet_peers(config, read_settings(config)); }

// Its length and its bytes depend on all three; rank 0's is empty for salt 0.
Bytes part_of(int rank, int salt, int unit) {
  Bytes part(static_cast<std::size_t>((rank + salt % 3) * unit));
  for (std::size_t i = 0; i < part.size(); ++i) part[i] = static_cast<std::byte>(i * 7 + rank * 31U + salt);
  return part;
}

void check_gather(Bootstrap& peers, int salt, int unit = 5) {
  std::vector<Bytes> expected(static_cast<std::size_t>(peers.size()));
  for (int rank = 0; rank < peers.size(); ++rank) expected[rank] = part_of(rank, salt, unit);
  if (peers.all_gather(expected[peers.rank()]) != expected) throw std::runtime_error("wrong parts");
}

// "RANK/SIZE" after two checked gathers.
Body gathers(const Config& config, int salt = 0, int unit = 5) {
  return [=] {
    const auto peers = meet(config);
    check_gather(*peers, salt, unit);
    check_gather(*peers, salt + 1, unit);
    return fmt::format("{}/{}", peers->rank(), peers->size());
  };
}

// An Error becomes "CODE [RANKS] MESSAGE".
Body rank_process(const Body& body, const Variables& variables = {}) {
  return [=]() -> std::string {
    test_process::use_variables(variables);
    try {
      return body();
    } catch (const Error& error) {
      std::string ranks;
      for (const int rank : error.ranks()) ranks += fmt::format("{}{}", ranks.empty() ? "" : " ", rank);
      return fmt::format("{} [{}] {}", name(error.code()), ranks, error.what());
    }
  };
}

// Rank 0 starts last.
void expect_job(int size, const std::function<Body(int)>& make) {
  std::deque<Child> ranks;
  for (int rank = size - 1; rank >= 0; --rank) ranks.emplace_front(make(rank));
  for (int rank = 0; rank < size; ++rank) EXPECT_EQ(ranks[rank].output(), fmt::format("{}/{}", rank, size));
}

// A meeting point that is this test's alone.
class Site {
 public:
  explicit Site(const std::string& host) {
    static int count = 0;
    text_ = fmt::format("@dictcomm-test-{}-{}", getpid(), ++count);
    if (host == "local") return;
    // A bound socket that does not listen keeps the port from others, and lets rank 0 bind it too.
    SocketAddress address = numeric_address(host);
    holder_.reset(socket(address.family(), SOCK_STREAM, 0));
    const int on = 1;
    if (setsockopt(holder_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        bind(holder_.get(), address.get(), address.length) != 0 ||
        getsockname(holder_.get(), address.get(), &address.length) != 0) {
      throw std::system_error(errno, std::generic_category(), host);
    }
    text_ = address.text();
  }

  const std::string& text() const { return text_; }
  std::string port() const { return text_.substr(text_.rfind(':') + 1); }
  SocketAddress address() const { return resolve(parse_meeting_point(text_).value()).front(); }
  Config config(int rank, int size, std::chrono::milliseconds timeout = 30s, const std::string& token = "ours") const {
    return {.rank = rank, .size = size, .rendezvous = text_, .connect_timeout = timeout, .token = token};
  }

  // Connects once rank 0 listens.
  Socket call() const {
    for (const auto deadline = soon();; std::this_thread::sleep_for(1ms)) {
      try {
        return Socket::connect(address(), deadline);
      } catch (const std::system_error&) {
        if (std::chrono::steady_clock::now() > deadline) throw;
      }
    }
  }

 private:
  FileDescriptor holder_;
  std::string text_;
};

Message next_message(Socket& link) {
  if (auto message = link.await(take_message, soon())) return *message;
  throw std::runtime_error("no message came");
}

Socket answer_call(const Socket& listener) {
  if (!listener.wait(soon())) throw std::runtime_error("nobody called");
  Socket link = listener.accept();
  next_message(link);
  return link;
}

// The test itself takes the place of a rank, so that it knows when rank 0 has admitted it.
Socket join_as(const Site& site, int rank, int size) {
  Socket link = site.call();
  link.send(encode_message(Hello{rank, size, 30'000, "ours"}), soon());
  std::get<Admitted>(next_message(link));
  return link;
}

Bytes of_version_99(const Message& message) {
  Bytes bytes = encode_message(message);
  bytes[4] = std::byte{99};
  return bytes;
}

class Rendezvous : public ::testing::TestWithParam<std::string> {
 protected:
  Body rank(int number, int size, std::chrono::milliseconds timeout = 30s, const std::string& token = "ours") const {
    return rank_process(gathers(site_.config(number, size, timeout, token)));
  }
  const Site& site() const { return site_; }

 private:
  Site site_{GetParam() == "tcp" ? "127.0.0.1" : "local"};
};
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
            "bootstrap [2 3] the protocol is version 6 on ranks 0-1, but version 99 on ranks 2-3; run the same "
            "dictcomm on all ranks");
  EXPECT_CONTAINS(outcome(old), "bootstrap [2 3] the protocol is version 6 on ranks 0-1, but older or not dictcomm's");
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
