#include "tools/launcher/processes.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <system_error>
#include <thread>

namespace dictcomm::detail {
namespace {

// A process that is stuck in a driver or on a lost file system survives SIGKILL.
constexpr std::chrono::seconds kLongestDeath{30};

std::optional<rlimit> inherited_descriptor_limit;  // once this process has raised its own

// In the child, after fork. Returns only on failure, with errno set.
void become(SpawnOptions& options, pid_t parent) {
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) return;
  if (getppid() != parent) raise(SIGKILL);
  if (!options.keeps_stdin && dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) < 0) return;
  for (int i = 0; i < 2; ++i) {
    if (options.output[i] && dup2(options.output[i].get(), STDOUT_FILENO + i) < 0) return;
  }
  if (inherited_descriptor_limit && setrlimit(RLIMIT_NOFILE, &*inherited_descriptor_limit) != 0) return;
  for (const auto& [name, value] : options.variables) {
    if (setenv(name, value.c_str(), 1) != 0) return;
  }
  std::vector<char*> words(options.command.size() + 1);
  for (std::size_t i = 0; i < options.command.size(); ++i) words[i] = options.command[i].data();
  sigprocmask(SIG_SETMASK, &options.signal_mask, nullptr);
  execvp(options.command.front().c_str(), words.data());
}

}  // namespace

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

std::string report_line(std::string_view text) { return fmt::format("dictcomm run: {}\n", text); }

void report(std::string_view text) { std::fputs(report_line(text).c_str(), stderr); }

Pipe::Pipe() {
  int ends[2];
  checked(pipe2(ends, O_CLOEXEC), "pipe");
  read_end.reset(ends[0]);
  write_end.reset(ends[1]);
}

Spawned spawn(SpawnOptions options) {
  Pipe errors;  // a successful exec closes it with nothing written
  const pid_t parent = getpid();
  const pid_t pid = checked(fork(), "fork");
  if (pid == 0) {
    become(options, parent);
    const int error = errno;
    [[maybe_unused]] const ssize_t written = write(errors.write_end.get(), &error, sizeof error);
    _exit(EXIT_FAILURE);
  }
  errors.write_end.reset();
  int error = 0;
  return {pid, read(errors.read_end.get(), &error, sizeof error) > 0 ? error : 0};
}

void allow_more_descriptors() {
  rlimit limit{};
  checked(getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) inherited_descriptor_limit = limit;
}

void adopt_orphans() { checked(prctl(PR_SET_CHILD_SUBREAPER, 1), "prctl"); }

std::set<pid_t> children() {
  // Not every kernel lists a process's children, but waitid accepts only a child, and WNOWAIT leaves it as it is.
  const auto any_child = [](idtype_t type, pid_t pid) {
    siginfo_t info{};
    return waitid(type, static_cast<id_t>(pid), &info, WEXITED | WNOHANG | WNOWAIT) == 0;
  };
  std::set<pid_t> found;
  if (!any_child(P_ALL, 0)) return found;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc"), closedir);
  if (!folder) return found;
  while (const dirent* entry = readdir(folder.get())) {
    const auto pid = static_cast<pid_t>(std::strtol(entry->d_name, nullptr, 10));
    if (pid > 0 && any_child(P_PID, pid)) found.insert(pid);
  }
  return found;
}

void kill_descendants(const std::set<pid_t>& spared) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestDeath;
  std::set<pid_t> left;
  do {
    left = children();
    for (const pid_t pid : spared) left.erase(pid);
    if (left.empty()) return;
    for (const pid_t pid : left) kill(pid, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    for (const pid_t pid : left) waitpid(pid, nullptr, WNOHANG);
  } while (std::chrono::steady_clock::now() < deadline);
  for (const pid_t pid : left) report(fmt::format("process {} is still there after SIGKILL", pid));
}

bool is_stopped(pid_t child) {
  siginfo_t info{};
  return waitid(P_PID, child, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 && info.si_pid == child &&
         info.si_status == SIGSTOP;
}

std::string signal_name(int signal) {
  constexpr std::pair<int, const char*> kNames[] = {
      {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},   {SIGABRT, "SIGABRT"},
      {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGKILL, "SIGKILL"}, {SIGUSR1, "SIGUSR1"}, {SIGSEGV, "SIGSEGV"},
      {SIGUSR2, "SIGUSR2"}, {SIGPIPE, "SIGPIPE"}, {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"}};
  for (const auto& [number, name] : kNames) {
    if (number == signal) return name;
  }
  return fmt::format("signal {} ({})", signal, strsignal(signal));
}

std::string describe_end(int status) {
  if (WIFSIGNALED(status)) return "was killed by " + signal_name(WTERMSIG(status));
  return fmt::format("exited with code {}", WEXITSTATUS(status));
}

int exit_code(int status) { return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status); }

}  // namespace dictcomm::detail
