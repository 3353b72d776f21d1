// Jobs on four hosts with two ranks each. Launchers start this same program, with --rank.
#include <gtest/gtest.h>

#include <thread>

#include <dictcomm/dictcomm.hpp>

#include "tests/hosts/network.hpp"
#include "tests/support/stopwatch.hpp"

namespace dictcomm::test_process {
namespace {

using namespace std::chrono_literals;

constexpr int kRanks = 2 * Network::kHosts;

void say(const std::string& line) {
  std::fputs((line + '\n').c_str(), stdout);
  std::fflush(stdout);
}

// Throws unless a reduction and a gather, both with parts too large to go in one piece, come out right.
void work(Communicator& comm) {
  constexpr int kLength = 70'000;
  std::vector<int> numbers(kLength);
  for (int i = 0; i < kLength; ++i) numbers[i] = i + comm.rank();
  const Dict mine{{"numbers", Tensor::from(numbers)}, {"only" + std::to_string(comm.rank()), comm.rank()}};
  const Reduced most = comm.all_reduce(mine, {.op = Op::max});
  const std::vector<Dict> all = comm.all_gather(mine);
  const auto check = [](const Dict& dict, int rank) {
    const auto got = dict.at("numbers").as<Tensor>().data<const int>();
    bool right = got.size() == kLength && dict.at("only" + std::to_string(rank)).as<std::int64_t>() == rank;
    for (int i = 0; right && i < kLength; ++i) right = got[i] == i + rank;
    if (!right) throw std::runtime_error("a wrong result");
  };
  check(most.values, comm.size() - 1);
  for (int rank = 0; rank < comm.size(); ++rank) check(all.at(rank), rank);
}

// Works, and tells how it reached each rank: "m" through shared memory, "t" over TCP, and "-" for itself.
std::string report(const Config& config) {
  auto comm = Communicator::connect(config);
  work(comm);
  (void)comm.all_to_all(std::vector<Dict>(comm.size()));  // which uses every path
  std::string ways;
  for (const std::string& path : comm.stats().paths) {
    const bool is_shared = path.find("sysv") != std::string::npos || path.find("posix") != std::string::npos;
    ways += path == "self" ? '-' : is_shared ? 'm' : path.find("tcp") != std::string::npos ? 't' : '?';
  }
  comm.barrier();  // a rank that has left has no path
  return fmt::format("rank {}, local rank {}: {}\n", comm.rank(), comm.local_rank(), ways);
}

std::string expected_report(int rank) {
  std::string ways(kRanks, 't');
  ways[rank] = '-';
  ways[rank ^ 1] = 'm';
  return fmt::format("rank {}, local rank {}: {}\n", rank, rank % 2, ways);
}

std::string work_until_it_fails(const Config& config) {
  auto comm = Communicator::connect(config);
  try {
    work(comm);
    comm.barrier();
    say("working");
    for (int round = 0; round < 100'000; ++round) work(comm);
  } catch (const Error& error) {
    std::string ranks;
    for (const int rank : error.ranks()) ranks += ' ' + std::to_string(rank);
    return fmt::format("{} of{}: {}\n", name(error.code()), ranks, error.what());
  }
  return "it never failed";
}

using RankBody = std::function<std::string(const Config&)>;

Body as_rank(const RankBody& body, const Config& config) {
  return [=] {
    use_variables({});
    return body(config);
  };
}

class Hosts : public Namespaces {
 protected:
  void SetUp() override {
    Namespaces::SetUp();
    if (!IsSkipped() && !HasFailure()) network_.emplace();
  }

  const Host& head() const { return network_->head; }
  const Host& host(int number) const { return network_->hosts.at(number); }

  void start(int rank, const RankBody& body) {
    Config config = config_;
    config.rank = rank;
    ranks_.try_emplace(rank, host(rank / 2).runs(as_rank(body, config)));
  }
  void start_all(const RankBody& body) {
    for (int rank = 0; rank < kRanks; ++rank) start(rank, body);
  }
  // As a script does it that knows only torch's variables.
  void start_with_master(int rank, const std::string& address, Variables variables = {}) {
    variables.insert({{"RANK", std::to_string(rank)},
                      {"WORLD_SIZE", std::to_string(kRanks)},
                      {"MASTER_ADDR", address},
                      {"MASTER_PORT", "29500"}});
    ranks_.try_emplace(rank, host(rank / 2).runs(program({SELF_PATH, "--rank"}, variables)));
  }
  void start_working() {
    start_all(work_until_it_fails);
    for (auto& [rank, child] : ranks_) child.await("working\n");
  }
  // The output is compared whole, so any noise from UCX shows.
  void expect_reports() {
    for (auto& [rank, child] : ranks_) EXPECT_EQ(child.output(), expected_report(rank));
  }
  void expect_error(int rank, const std::string& beginning, const std::string& part) {
    const std::string& output = ranks_.at(rank).output();
    EXPECT_TRUE(output.starts_with("working\n" + beginning)) << "rank " << rank << ": " << output;
    EXPECT_CONTAINS(output, part);
    EXPECT_EQ(std::ranges::count(output, '\n'), 2) << output;
    EXPECT_EQ(ranks_.at(rank).exit_code(), 0);
  }

  Config config_{.size = kRanks, .rendezvous = "host0:29600", .timeout = 40s, .token = "secret"};
  std::optional<Network> network_;
  std::map<int, Child> ranks_;
};

TEST_F(Hosts, UnderDictcommRunWithRankZeroLast) {
  // As Debian has it. The others know host0 by its real address.
  host(0).set_names("127.0.1.1 host0\n");
  std::map<int, Child> nodes;
  for (int node = Network::kHosts - 1; node >= 0; --node) {
    nodes.try_emplace(
        node, host(node).runs(program({CLI_PATH, "run", "-n", "2", "--nodes", "4", "--node-rank", std::to_string(node),
                                       "--rendezvous", "host0:29600", SELF_PATH, "--rank"},
                                      {{"DICTCOMM_TOKEN", "secret"}})));
    if (node != 1) continue;
    // Until every other host has been turned away at least once.
    for (int other = 1; other < Network::kHosts; ++other) {
      host(other).shell(
          R"(for i in $(seq 2000); do awk '/^Tcp: [0-9]/ { exit !$8 }' /proc/net/snmp && exit; sleep 0.02; done; exit 1)");
    }
  }
  for (auto& [node, child] : nodes) {
    const std::string first = expected_report(2 * node);
    const std::string second = expected_report(2 * node + 1);
    EXPECT_TRUE(child.output() == first + second || child.output() == second + first) << child.output();
    EXPECT_EQ(child.exit_code(), 0);
  }
}

TEST_F(Hosts, TheDoctorShowsThemAndTheRouteOfEachPair) {
  std::deque<Child> nodes;
  for (const int node : {0, 1}) {
    nodes.emplace_back(
        host(node).runs(program({CLI_PATH, "run", "-n", "2", "--nodes", "2", "--node-rank", std::to_string(node),
                                 "--rendezvous", "host0:29600", CLI_PATH, "doctor"},
                                {{"DICTCOMM_TOKEN", "secret"}})));
  }
  const std::string& text = nodes[0].output();
  EXPECT_CONTAINS(text, "host 0: host0, ranks 0-1\nhost 1: host1, ranks 2-3\n");
  const auto count = [&text](const std::string& part) {
    int found = 0;
    for (std::size_t at = 0; (at = text.find(part, at + 1)) != std::string::npos;) ++found;
    return found;
  };
  EXPECT_EQ(count("intact   shm    mapped"), 4) << text;
  EXPECT_EQ(count("intact   ucp    tcp"), 8) << text;
}

TEST_F(Hosts, UnderMpirun) {
  std::string agent = "#!/bin/sh\ncase $1 in\n";
  for (int i = 0; i < Network::kHosts; ++i) agent += fmt::format("host{}) pid={};;\n", i, host(i).pid());
  agent += "*) exit 1;;\nesac\nshift\nexec nsenter -t $pid -n -i -u -m sh -c \"$*\"\n";
  const std::string install = "cat >/dev/shm/agent <<'END'\n" + agent + "END\nchmod +x /dev/shm/agent";
  head().shell(install);
  for (int i = 0; i < Network::kHosts; ++i) host(i).shell(install);  // version 4 looks for it everywhere
  Words command{MPIRUN_PATH, "-n", "8", "--bind-to", "none", "--host", "host0:2,host1:2,host2:2,host3:2"};
#ifndef WITH_PMIX
  command.insert(command.end(), {"-x", "DICTCOMM_RENDEZVOUS=host0:29600"});
#endif
  command.insert(command.end(), {SELF_PATH, "--rank"});
  Child job(head().runs(program(command, {{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                                          {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                                          {"LSAN_OPTIONS", "detect_leaks=0"},  // PMIx keeps memory until the end
                                                                               // Open MPI 4, then 5
                                          {"OMPI_MCA_plm_rsh_agent", "/dev/shm/agent"},
                                          {"OMPI_MCA_plm_rsh_no_tree_spawn", "1"},
                                          {"PRTE_MCA_plm_ssh_agent", "/dev/shm/agent"},
                                          {"PRTE_MCA_plm_ssh_no_tree_spawn", "1"}})));
  for (int rank = 0; rank < kRanks; ++rank) EXPECT_CONTAINS(job.output(), expected_report(rank));
  EXPECT_EQ(job.exit_code(), 0) << job.output();
}

TEST_F(Hosts, SurvivorsNameAKilledRank) {
  for (const int victim : {0, 5}) {
    ranks_.clear();
    start_working();
    kill(ranks_.at(victim).pid(), SIGKILL);
    for (int rank = 0; rank < kRanks; ++rank) {
      if (rank == victim) continue;
      expect_error(rank, fmt::format("peer_failed of {}:", victim),
                   fmt::format("rank {} (host{}, pid", victim, victim / 2));
    }
  }
}

TEST_F(Hosts, ASurvivorNamesDeadRanksThatWereNotItsNeighbours) {
  start_working();
  for (const int signal : {SIGSTOP, SIGKILL}) {
    for (int rank = 1; rank < kRanks; ++rank) kill(ranks_.at(rank).pid(), signal);
  }
  expect_error(0, "peer_failed of 1 2 3 4 5 6 7:", "rank 5 (host2, pid");
}

TEST_F(Hosts, TheMastersNameMayResolveLate) {
  for (int rank = 0; rank < kRanks; ++rank) start_with_master(rank, "master", {{"DICTCOMM_WARN_AFTER", "100ms"}});
  for (auto& [rank, child] : ranks_) child.await("cannot look up the host \"master\"");
  for (int i = 0; i < Network::kHosts; ++i) host(i).set_names("10.77.0.10 master\n");
  for (auto& [rank, child] : ranks_) ASSERT_TRUE(child.output().ends_with(expected_report(rank))) << child.output();
}

TEST_F(Hosts, TheMasterMayCallItselfLocalhost) {
  for (int rank = 0; rank < kRanks; ++rank) start_with_master(rank, rank < 2 ? "localhost" : "host0");
  expect_reports();
}

TEST_F(Hosts, ACutLinkIsATimeoutThatNamesTheOtherSide) {
  config_.on_warning = [](std::string_view) {};
  start_all([](const Config& config) {
    auto comm = Communicator::connect(config);
    work(comm);
    comm.barrier();
    say("working");
    raise(SIGSTOP);
    try {
      comm.barrier({.timeout = 300ms});
    } catch (const Error& error) {
      return fmt::format("{} of {} ranks from {}: {}\n", name(error.code()), error.ranks().size(), error.ranks().at(0),
                         error.what());
    }
    return std::string("it never failed");
  });
  for (auto& [rank, child] : ranks_) {
    child.await("working\n");
    waitpid(child.pid(), nullptr, WUNTRACED);
  }
  head().shell("ip link set port2 down");
  const test::Stopwatch stopwatch;
  for (auto& [rank, child] : ranks_) kill(child.pid(), SIGCONT);
  ranks_.at(0).await("timeout of");
  EXPECT_TRUE(stopwatch.is_at(300ms));
  for (int rank = 0; rank < kRanks; ++rank) {
    if (rank / 2 == 2) {
      expect_error(rank, "timeout of 6 ranks from 0:", "ranks 0-3, 6-7 do not answer");
    } else {
      expect_error(rank, "timeout of 2 ranks from 4:", "ranks 4-5 do not answer");
    }
  }
}

TEST_F(Hosts, LostPacketsChangeNoResult) {
  for (int i = 0; i < Network::kHosts; ++i) {
    host(i).shell(R"(nft 'add table inet faults; add chain inet faults in { type filter hook input priority 0; };
      add rule inet faults in iifname eth0 meta l4proto tcp numgen inc mod 50 == 25 counter drop')");
  }
  start_all(report);
  expect_reports();
  for (int i = 0; i < Network::kHosts; ++i) EXPECT_LACKS(host(i).shell("nft list ruleset"), "packets 0 ");
}

TEST_F(Hosts, TheRendezvousNameMayGiveEitherFamily) {
  host(1).set_names("fd77::10 host0\n");
  for (const char* at_rank_zero : {"10.77.0.10 host0\n", "fd77::10 host0\n"}) {
    host(0).set_names(at_rank_zero);
    ranks_.clear();
    start_all(report);
    expect_reports();
  }
}

TEST_F(Hosts, AnUnreachableRendezvousListsWhatWasTried) {
  host(1).set_names("fd77::99 host0\n10.77.0.10 host0\n");
  host(1).shell("ip route add unreachable fd77::99");
  config_.timeout = 300ms;
  start(2, report);
  EXPECT_CONTAINS(ranks_.at(2).output(), "tried 10.77.0.10:29600 (Connection refused)");
  EXPECT_CONTAINS(ranks_.at(2).output(), "tried [fd77::99]:29600 (No route to host)");
}

TEST_F(Hosts, SpareInterfacesThatLeadNowhereAreAvoided) {
  // A bridge such as Docker's and a plain link, each with the same address on every host.
  for (int i = 0; i < Network::kHosts; ++i) {
    host(i).shell(R"(ip link add docker0 type bridge; ip address add 172.17.0.1/16 dev docker0
      ip link add aside type veth peer name beyond; ip address add 192.168.9.1/24 dev aside
      ip link set beyond master docker0 up; ip link set aside up; ip link set docker0 up)");
  }
  for (int i = 0; i < Network::kHosts; ++i) {
    for (const char* interface : {"docker0", "aside"}) host(i).shell(Network::until_running(interface));
  }
  start_all(report);
  expect_reports();
}

TEST_F(Hosts, RanksOfOneHostShareMemoryWithThoseThatTheyCan) {
  config_.size = 4;
  const Host apart("host0");  // for its IPC namespace
  for (int rank = 0; rank < 4; ++rank) {
    config_.rank = rank;
    const auto body = [rank, space = fmt::format("/proc/{}/ns/", apart.pid())](const Config& config) {
      for (const char* kind : {"ipc", "mnt"}) {
        if (rank >= 2) must(setns(detail::FileDescriptor(open((space + kind).c_str(), O_RDONLY)).get(), 0), "setns");
      }
      return report(config);
    };
    config_.rendezvous = "@two-containers";
    ranks_.try_emplace(rank, host(0).runs(as_rank(body, config_)));
  }
  for (const auto& [rank, ways] : {std::pair{0, "-mtt"}, {1, "m-tt"}, {2, "tt-m"}, {3, "ttm-"}})
    EXPECT_EQ(ranks_.at(rank).output(), fmt::format("rank {0}, local rank {0}: {1}\n", rank, ways));
}

// Sixteen ranks on one host, whose /dev/shm has 64 MiB.
class Crowd : public Namespaces {
 protected:
  static constexpr int kSize = 16;

  // Returns what the ranks printed beyond their reports, and adds those to `reports`.
  static std::string run(const std::string& preparation, int namespaces, std::string& reports) {
    const Host host("crowded");
    host.shell(preparation);
    std::deque<Child> ranks;
    const auto body = [namespaces](const Config& config) {
      must(unshare(namespaces), "unshare");
      return report(config);
    };
    for (int rank = 0; rank < kSize; ++rank) {
      ranks.emplace_back(
          host.runs(as_rank(body, {.rank = rank, .size = kSize, .rendezvous = "@crowd", .timeout = 40s})));
    }
    std::string noise;
    for (int rank = 0; rank < kSize; ++rank) {
      const std::string& output = ranks[rank].output();
      const std::size_t at = std::min(output.find(fmt::format("rank {0}, local rank {0}: ", rank)), output.size());
      EXPECT_EQ(ranks[rank].exit_code(), 0) << output;
      noise += output.substr(0, at);
      reports += output.substr(std::min(output.find(':', at), output.size()));
    }
    return noise;
  }

  std::string ways_;
};

TEST_F(Crowd, NeedsNoMoreThanASmallDevShm) {
  // With data loaders holding most of it.
  EXPECT_EQ(run("fallocate -l 60M /dev/shm/batches", 0, ways_), "");
  EXPECT_LACKS(ways_, "t");
}

TEST_F(Crowd, WarnsAtMostOnceWhenSystemVMemoryIsShortToo) {
  const std::string noise = run("echo 8192 >/proc/sys/kernel/shmall", 0, ways_);
  EXPECT_LE(std::ranges::count(noise, '\n'), 1) << noise;
}

TEST_F(Crowd, WarnsOnceWhenThereIsNoSharedMemory) {
  const std::string noise = run("echo 0 >/proc/sys/kernel/shmall; mount -o remount,size=4k /dev/shm", 0, ways_);
  EXPECT_TRUE(noise.starts_with("dictcomm: warning: ranks 0-15 found too little shared memory")) << noise;
  EXPECT_EQ(std::ranges::count(noise, '\n'), 1) << noise;
  EXPECT_LACKS(ways_, "m");
}

TEST_F(Crowd, SurvivesADevShmThatFillsToTheLastPage) {
  // A worker's first allocation takes 36 KiB, so its second finds no room at all.
  for (const int kib : {36, 16 * 36}) {
    const std::string noise =
        run(fmt::format("echo 0 >/proc/sys/kernel/shmall; mount -o remount,size={}k /dev/shm", kib), 0, ways_);
    EXPECT_EQ(std::ranges::count(noise, '\n'), 1) << noise;
  }
}

TEST_F(Crowd, UsesTcpBetweenIpcNamespaces) {
  EXPECT_EQ(run("true", CLONE_NEWIPC, ways_), "");
  EXPECT_LACKS(ways_, "m");
}

}  // namespace
}  // namespace dictcomm::test_process

int main(int argc, char** argv) {
  if (argc == 2 && argv[1] == std::string_view("--rank")) {
    return std::fputs(dictcomm::test_process::report({.timeout = std::chrono::seconds(40)}).c_str(), stdout) < 0;
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
