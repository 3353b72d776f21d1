// Stats::waited, the log and the trace.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cereal/archives/json.hpp>  // for RapidJSON, a parser that owes nothing to the library

#include <algorithm>
#include <csignal>
#include <fstream>
#include <iostream>
#include <set>
#include <sstream>
#include <thread>

#include "tests/support/checks.hpp"
#include "tests/support/processes.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

class Journal : public testing::Test {
 protected:
  void TearDown() override { unlink(path.c_str()); }

  std::string text() const {
    std::ostringstream all;
    all << std::ifstream(path).rdbuf();
    return all.str();
  }

  /// What two ranks print during a good call and a bad one.
  std::string log_at(const char* level) const {
    unlink(path.c_str());
    expect_ranks_pass(2, [&](const Config& config) {
      dup2(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600), STDERR_FILENO);
      setenv("DICTCOMM_LOG", level, 1);
      Communicator comm = Communicator::connect(config);
      (void)comm.all_reduce(1, {.label = "two\nlines"});
      (void)comm.all_reduce_async({{"name", "text"}});
    });
    return text();
  }

  rapidjson::Document trace() const {
    rapidjson::Document events;
    EXPECT_FALSE(events.Parse<rapidjson::kParseValidateEncodingFlag>(text().c_str()).HasParseError()) << text();
    return events;
  }

  const std::string path = testing::TempDir() + "dictcomm-journal-" + std::to_string(getpid());
};

int count(const std::string& text, const std::string& words) {
  int found = 0;
  for (auto at = text.find(words); at != std::string::npos; at = text.find(words, at + 1)) ++found;
  return found;
}

TEST_F(Journal, TheStragglerIsTheRankThatWaitedLeast) {
  expect_ranks_pass(3, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    if (comm.rank() == 1) std::this_thread::sleep_for(500ms);
    comm.barrier();
    const auto waits = comm.all_gather_object(comm.stats().waited.count());
    EXPECT_EQ(std::ranges::min_element(waits) - waits.begin(), 1);
    EXPECT_GT(std::chrono::nanoseconds(waits[0]), 250ms);
  });
}

using Ranks = std::vector<int>;

Ranks blamed_by_the_docs(
    Communicator& comm, const std::function<void(int step)>& work,
    const std::function<void()>& meet_elsewhere = [] {}) {
#include "straggler_recipe.inc"
  return stragglers;
}

void work_for(std::chrono::milliseconds time) { std::this_thread::sleep_for(time); }

/// On four ranks, which exchange directly and then along the tree.
void on_both_schedules(const std::function<void(Communicator&)>& body) {
  for (const char* direct_ranks : {"8", "1"}) {
    expect_ranks_pass(4, [&](const Config& config) {
      setenv("DICTCOMM_DIRECT_RANKS", direct_ranks, 1);
      Communicator comm = Communicator::connect(config);
      body(comm);
    });
  }
}

TEST(Straggler, IsNotTheRankThatWasSlowToStart) {
  on_both_schedules([](Communicator& comm) {
    if (comm.rank() == 0) work_for(700ms);
    const auto work = [&](int /*step*/) {
      if (comm.rank() == 2) work_for(100ms);
      (void)comm.all_reduce(1);
    };
    EXPECT_EQ(blamed_by_the_docs(comm, work), Ranks{2});
  });
}

TEST(Straggler, IsNotARankThatWaitsForItElsewhere) {
  on_both_schedules([](Communicator& comm) {
    Communicator pair = comm.split(comm.rank() / 2);
    const auto work = [&](int /*step*/) { work_for(comm.rank() == 3 ? 100ms : 0ms); };
    const auto meet_elsewhere = [&] {
      pair.barrier();
      if (comm.rank() == 2) work_for(2ms);
    };
    EXPECT_EQ(blamed_by_the_docs(comm, work, meet_elsewhere), Ranks{3});
  });
}

TEST(Straggler, MayBeStoppedInsideACall) {
  on_both_schedules([](Communicator& comm) {
    // Rank 1 is stopped while it waits for rank 0, which is a little late.
    const auto pids = comm.all_gather_object(getpid());
    std::jthread waker;
    const auto work = [&](int step) {
      if (step != 0 || comm.rank() != 0) return;
      work_for(60ms);
      kill(pids[1], SIGSTOP);
      waker = std::jthread([&pids] {
        work_for(1s);
        kill(pids[1], SIGCONT);
      });
    };
    EXPECT_EQ(blamed_by_the_docs(comm, work), Ranks{1});
  });
}

TEST(Straggler, ThereMayBeNoneOrSeveral) {
  on_both_schedules([](Communicator& comm) {
    EXPECT_EQ(blamed_by_the_docs(comm, [](int /*step*/) { work_for(300ms); }), Ranks{});
    EXPECT_EQ(blamed_by_the_docs(comm, [&](int /*step*/) { work_for(comm.rank() % 2 * 100ms); }), (Ranks{1, 3}));
  });
}

TEST_F(Journal, EachLogLevelAddsItsLines) {
  EXPECT_EQ(log_at("off"), "");
  for (const auto& [level, infos, debugs] : {std::tuple{"", 0, 0}, {" Info ", 4, 0}, {"DEBUG", 4, 2}}) {
    const std::string log = log_at(level);
    EXPECT_EQ(count(log, "dictcomm: warning: "), 2) << log;
    EXPECT_EQ(count(log, "dictcomm: info: "), infos) << log;
    EXPECT_EQ(count(log, R"(: all_reduce #1 "two\x0alines" (journal_test.cpp:)"), debugs) << log;
    EXPECT_EQ(count(log, "\n"), 2 + infos + debugs) << log;
  }
}

TEST_F(Journal, BadSettingsAreNamed) {
  expect_ranks_pass(1, [](const Config& /*unused*/) {
    EXPECT_ERROR(Communicator::connect({.trace = "/no/such/folder/t.json"}), Errc::invalid_argument, "DICTCOMM_TRACE",
                 "/no/such/folder", "No such file");
    setenv("DICTCOMM_LOG", "loud", 1);
    EXPECT_ERROR(Communicator::connect(), Errc::invalid_argument, "DICTCOMM_LOG", "loud", "debug");
  });
}

TEST_F(Journal, TheTraceIsOneJsonFileWithEveryCallOfEveryRankAndGroup) {
  std::ofstream(path) << std::string(100'000, 'x');  // of an earlier job
  const auto now = [] { return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1); };
  const std::int64_t before = now();
  expect_ranks_pass(3, [&](const Config& config) {
    setenv("DICTCOMM_TRACE", path.c_str(), 1);
    Communicator comm = Communicator::connect(config);
    for (int step = 0; step < 50; ++step) comm.barrier({.label = "\"}]\\\n\xff\xc3\xa9"});
    EXPECT_ERROR(comm.all_reduce({{"name", "text"}}), Errc::invalid_argument);
    comm.split(comm.rank() % 2).all_gather_async({}).get();
    Communicator::connect({.rank = 0, .size = 1}).agree({});
  });
  const rapidjson::Document events = trace();
  ASSERT_TRUE(events.IsArray());
  std::multiset<std::string> names;
  std::set<int> tracks;
  for (const auto& event : events.GetArray()) {
    if (event["ph"] != "X") continue;
    const std::string name = *names.emplace(event["name"].GetString());
    tracks.insert(event["tid"].GetInt());
    EXPECT_GE(event["ts"].GetDouble(), before);
    EXPECT_LE(event["ts"].GetDouble() + event["dur"].GetDouble(), now());
    EXPECT_GE(event["dur"].GetDouble(), event["args"]["waited_us"].GetDouble());
    EXPECT_STREQ(event["args"]["label"].GetString(), name == "barrier" ? "\"}]\\\n\xef\xbf\xbd\xc3\xa9" : "");
    EXPECT_EQ(event["args"].HasMember("error"), name == "all_reduce");
  }
  EXPECT_EQ(names.count("barrier"), 150U);
  for (const char* name : {"all_reduce", "split", "all_gather", "agree"}) EXPECT_EQ(names.count(name), 3U) << name;
  EXPECT_EQ(tracks.size(), 9U);
}

TEST_F(Journal, TheTraceSurvivesAKillAndALockedFileHoldsNoCallUp) {
  const auto outcomes = run_ranks(1, [&](Config config) {
    config.trace = path;
    Communicator comm = Communicator::connect(config);
    const int other = open(path.c_str(), O_RDONLY);
    flock(other, LOCK_EX);
    comm.barrier();
    close(other);
    comm.barrier();
    raise(SIGKILL);
  });
  EXPECT_EQ(outcomes[0].signal, SIGKILL);
  EXPECT_TRUE(trace().IsArray());
  EXPECT_EQ(count(text(), R"("name":"barrier")"), 2);
}

}  // namespace
}  // namespace dictcomm::test
