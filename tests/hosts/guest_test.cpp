// What the library, and UCX behind it, leave of the program around them.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include <dictcomm/dictcomm.hpp>

#include "tests/bootstrap/child.hpp"
#include "tests/support/processes.hpp"

namespace dictcomm::test_process {
namespace {

// A new process of this program, in which only the library has been at work.
std::string signals_at_start(const Variables& variables) {
  Child child([&] {
    std::signal(SIGHUP, SIG_IGN);  // as under nohup
    return program(
        {"/proc/self/exe", "--gtest_filter=Guest.DISABLED_PrintsItsSignals", "--gtest_also_run_disabled_tests"},
        variables)();
  });
  return child.output();
}

// "default", "ignored", or the file that the handler is in.
std::string owner_of(int signal) {
  struct sigaction action {};
  sigaction(signal, nullptr, &action);
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN)
    return action.sa_handler == SIG_DFL ? "default" : "ignored";
  Dl_info info{};
  return dladdr(reinterpret_cast<void*>(action.sa_handler), &info) != 0 ? info.dli_fname : "unknown";
}

std::string signal_owners() {
  std::string text;
  for (int signal = 1; signal < 32; ++signal) text += std::to_string(signal) + ": " + owner_of(signal) + '\n';
  return text;
}

std::vector<std::string> environment() {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
  return entries;
}

std::ptrdiff_t entries_in(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

// Mappings of shared memory, and System V segments that this process made.
int shared_memory() {
  int count = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) count += line.find(" rw-s ") != std::string::npos ? 1 : 0;
  std::ifstream segments("/proc/sysvipc/shm");
  for (std::string line; std::getline(segments, line);) {
    std::string creator;
    std::istringstream(line) >> creator >> creator >> creator >> creator >> creator;
    count += creator == std::to_string(getpid()) ? 1 : 0;
  }
  return count;
}

void exchange(Communicator& comm, std::size_t length) {
  const std::vector<Dict> all = comm.all_gather({{"data", Tensor::from(std::vector<int>(length, comm.rank()))}});
  EXPECT_EQ(all.back().at("data").as<Tensor>().data<const int>().back(), comm.size() - 1);
}

// What the ranks write to stdout and stderr, or to just one of them.
std::string output_of(int size, const test::RankBody& body, int silenced = -1) {
  Child job([&] {
    if (silenced >= 0) dup2(open("/dev/null", O_WRONLY), silenced);
    test::run_ranks(size, body);
    return "";
  });
  return job.output();
}

TEST(Guest, DISABLED_PrintsItsSignals) { std::printf("\n%s", signal_owners().c_str()); }

TEST(Guest, LoadingTakesNoSignal) {
  const std::string owners = signals_at_start({});
  EXPECT_CONTAINS(owners, "\n1: ignored\n");
  EXPECT_LACKS(owners, "libucs");
}

TEST(Guest, LeavesUcxTheSignalsThatTheUserGivesIt) {
  const std::string owners = signals_at_start({{"UCX_DEBUG_SIGNO", "HUP"}, {"UCX_HANDLE_ERRORS", "bt"}});
  for (const char* signal : {"\n1: ", "\n11: "}) {
    const std::size_t at = owners.find(signal);
    ASSERT_NE(at, std::string::npos) << owners;
    EXPECT_CONTAINS(owners.substr(at, owners.find('\n', at + 1) - at), "libucs");
  }
}

TEST(Guest, ConnectingChangesNoSignalOrVariable) {
  test::expect_ranks_pass(2, [](const Config& config) {
    for (const int signal : {SIGHUP, SIGINT, SIGPIPE, SIGBUS}) std::signal(signal, [](int) {});
    const auto state = [] {
      sigset_t blocked;
      pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
      return std::tuple(signal_owners(), environment(), sigisemptyset(&blocked));
    };
    const auto before = state();
    {
      auto comm = Communicator::connect(config);
      exchange(comm, 100'000);
      EXPECT_EQ(state(), before);
    }
    EXPECT_EQ(state(), before);
  });
}

TEST(Guest, UcxWarnsOnStderrAndNeverOnStdout) {
  const auto body = [](const Config& config) {
    setenv("UCX_NET_DEVICES", "lo,no-such-device", 1);
    Communicator::connect(config).barrier();
  };
  EXPECT_EQ(output_of(2, body, STDERR_FILENO), "");
  EXPECT_CONTAINS(output_of(2, body, STDOUT_FILENO), "no-such-device");
}

TEST(Guest, DISABLED_PrintsItsPath) {
  test::expect_ranks_pass(2, [](const Config& config) {
    unsetenv("UCX_TLS");
    auto comm = Communicator::connect(config);
    std::printf("\npath: %s\n%s", comm.stats().paths[1 - comm.rank()].c_str(), signal_owners().c_str());
    comm.barrier();
  });
}

TEST(Guest, UcxConfCountsAsTheUsersChoice) {
  const auto output_with = [](const std::string& settings) {
    const auto folder = std::filesystem::temp_directory_path() / ("dictcomm-conf-" + std::to_string(getpid()));
    std::filesystem::create_directory(folder);
    std::ofstream(folder / "ucx.conf") << settings;
    // cma would mislead a sanitizer in forked ranks.
    Child child(
        program({"/proc/self/exe", "--gtest_filter=Guest.DISABLED_PrintsItsPath", "--gtest_also_run_disabled_tests"},
                {{"UCX_CONFIG_DIR", folder}, {"UCX_MODULES", "^cma"}}));
    const std::string output = child.output();
    std::filesystem::remove_all(folder);
    return output;
  };
  const std::string plain = output_with("# UCX_TLS=tcp\n");
  EXPECT_CONTAINS(plain, "\npath: mapped");
  EXPECT_LACKS(plain, "libucs");
  const std::string chosen = output_with("UCX_TLS = tcp\r\nUCX_DEBUG_SIGNO=HUP\n");
  EXPECT_CONTAINS(chosen, "\npath: tcp\n");
  EXPECT_CONTAINS(chosen, "libucs");
}

class GuestOver : public ::testing::TestWithParam<const char*> {
 protected:
  static Communicator connect(const Config& config) {
    if (GetParam() == std::string("tcp")) setenv("UCX_TLS", "tcp", 1);
    return Communicator::connect(config);
  }
};
INSTANTIATE_TEST_SUITE_P(, GuestOver, ::testing::Values("shm", "tcp"), [](const auto& each) { return each.param; });

TEST_P(GuestOver, ProgramsThatARankStartsInheritNothing) {
  test::expect_ranks_pass(3, [](const Config& config) {
    const auto inherited = [] { return Child(program({"ls", "/proc/self/fd"})).output(); };
    const int own = open("/dev/null", O_RDONLY);
    const std::string before = inherited();
    EXPECT_CONTAINS(before, std::to_string(own) + '\n');
    auto comm = connect(config);
    exchange(comm, 100'000);
    EXPECT_EQ(inherited(), before);
    comm.barrier();
  });
}

TEST_P(GuestOver, UcxIsQuietOnClosingAndAfterADeath) {
  for (const int victim : {-1, 0, 2}) {
    const std::string output = output_of(3, [victim](const Config& config) {
      auto comm = connect(config);
      exchange(comm, 1'000'000);
      if (victim < 0) return;
      if (comm.rank() == victim) ualarm(20'000, 0);  // in the middle of a transfer
      try {
        for (int round = 0; round < 100'000; ++round) exchange(comm, 1'000'000);
      } catch (const Error& error) {
        std::printf("%s;", std::string(name(error.code())).c_str());
      }
    });
    EXPECT_EQ(output, victim < 0 ? "" : "peer_failed;peer_failed;");
  }
}

TEST(Guest, ConnectingAgainAndAgainLeaksNothing) {
  test::expect_ranks_pass(2, [](const Config& config) {
    const auto held = [] {
      return std::tuple(entries_in("/proc/self/fd"), entries_in("/proc/self/task"), shared_memory());
    };
    const auto before = held();
    for (int round = 0; round < 200; ++round) {
      auto comm = Communicator::connect(config);
      exchange(comm, 10'000);
      if (round == 0) {
        EXPECT_GT(shared_memory(), std::get<2>(before));
      }
    }
    // A segment lasts until the peer has let go of it too, and a joined thread is listed for a moment longer.
    for (int tries = 0; tries < 1000 && held() != before; ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    EXPECT_EQ(held(), before);
  });
}

}  // namespace
}  // namespace dictcomm::test_process
