#include "tests/support/processes.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <system_error>
#include <thread>

#include <gtest/gtest.h>

namespace dictcomm::test {
namespace {

using Clock = std::chrono::steady_clock;

bool leaks_on_purpose = false;

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

// A report is the error's code, the number of its ranks, those ranks, and then its message.
void write_report(std::FILE* file, const Error& error) {
  const int head[] = {static_cast<int>(error.code()), static_cast<int>(error.ranks().size())};
  std::fwrite(head, sizeof head, 1, file);
  for (const int rank : error.ranks()) std::fwrite(&rank, sizeof rank, 1, file);
  std::fputs(error.what(), file);
}

std::optional<Error> read_report(std::FILE* file) {
  if (std::fseek(file, 0, SEEK_SET) != 0) return std::nullopt;
  int head[2];
  if (std::fread(head, sizeof head, 1, file) != 1) return std::nullopt;
  std::vector<int> ranks(head[1]);
  for (int& rank : ranks) EXPECT_EQ(std::fread(&rank, sizeof rank, 1, file), 1U);
  std::string message;
  for (int letter = std::fgetc(file); letter != EOF; letter = std::fgetc(file)) message += static_cast<char>(letter);
  return Error(static_cast<Errc>(head[0]), message, ranks);
}

[[noreturn]] void be_rank(const Config& config, const RankBody& body, std::FILE* report) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
#ifdef DICTCOMM_SANITIZED
  // UCX tries cma by reading its own iovec's address in the peer, onto that iovec. Forked ranks have their stacks at
  // one address, so the read succeeds, and the sanitizer then checks whatever the overwritten iovec points to.
  if (const char* chosen = std::getenv("UCX_TLS"); chosen == nullptr || chosen == std::string("all")) {
    setenv("UCX_TLS", "^cma", 1);
  }
#endif
  SCOPED_TRACE("on rank " + std::to_string(config.rank.value_or(0)));
  try {
    body(config);
  } catch (const Error& error) {
    write_report(report, error);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "unexpected exception: " << error.what();
  } catch (...) {
    ADD_FAILURE() << "unexpected exception";
  }
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

int wait_status(pid_t process, Clock::time_point deadline) {
  int status = 0;
  for (pid_t ended = 0; ended != process; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    ended = waitpid(process, &status, WNOHANG);
    if (ended < 0) throw std::system_error(errno, std::generic_category(), "waitpid");
    if (ended == 0 && Clock::now() > deadline) kill(process, SIGKILL);
  }
  return status;
}

}  // namespace

std::vector<Outcome> run_ranks(int size, const RankBody& body, std::chrono::seconds limit) {
  const Clock::time_point start = Clock::now();
  const std::string rendezvous =
      "@dictcomm-test-" + std::to_string(getpid()) + "-" + std::to_string(start.time_since_epoch().count());
  std::vector<File> reports;
  std::vector<pid_t> processes;
  std::fflush(nullptr);
  for (int rank = 0; rank < size; ++rank) {
    reports.emplace_back(std::tmpfile());
    if (!reports.back()) throw std::system_error(errno, std::generic_category(), "tmpfile");
    processes.push_back(fork());
    if (processes.back() < 0) throw std::system_error(errno, std::generic_category(), "fork");
    if (processes.back() == 0) {
      be_rank({.rank = rank, .size = size, .rendezvous = rendezvous}, body, reports.back().get());
    }
  }
  std::vector<Outcome> outcomes;
  for (int rank = 0; rank < size; ++rank) {
    const int status = wait_status(processes[rank], start + limit);
    outcomes.push_back({.error = read_report(reports[rank].get()),
                        .exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 0,
                        .signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0});
  }
  return outcomes;
}

void expect_ranks_pass(int size, const RankBody& body, std::chrono::seconds limit) {
  int rank = 0;
  for (const Outcome& outcome : run_ranks(size, body, limit)) {
    SCOPED_TRACE("rank " + std::to_string(rank++));
    if (outcome.error) ADD_FAILURE() << name(outcome.error->code()) << ": " << outcome.error->what();
    EXPECT_EQ(outcome.exit_code, 0);
    EXPECT_EQ(outcome.signal, 0);
  }
}

void exit_while_connected(int code) {
  leaks_on_purpose = true;
  std::exit(code);
}

}  // namespace dictcomm::test

// NOLINTNEXTLINE(readability-identifier-naming): LeakSanitizer looks it up
extern "C" __attribute__((visibility("default"))) int __lsan_is_turned_off() {
  return dictcomm::test::leaks_on_purpose ? 1 : 0;
}
