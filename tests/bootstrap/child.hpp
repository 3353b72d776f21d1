// Real processes for the tests of the bootstrap and the launcher.
#pragma once
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/file_descriptor.hpp"

namespace dictcomm::test_process {

using Variables = std::map<std::string, std::string>;

/// Makes `variables` the only ones of dictcomm and of launchers, whatever started the tests.
inline void use_variables(const Variables& variables) {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    for (const char* prefix : {"DICTCOMM_", "OMPI_COMM_", "PMI_", "PMIX_", "SLURM_", "TORCHELASTIC_", "MASTER_",
                               "LOCAL_", "MPI_LOCAL", "RANK=", "WORLD_SIZE="}) {
      if (text.starts_with(prefix)) names.emplace_back(text.substr(0, text.find('=')));
    }
  }
  for (const std::string& name : names) unsetenv(name.c_str());
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
}

using Words = std::vector<std::string>;

/// For a Child: becomes the program, with `variables` as use_variables has them.
inline std::function<std::string()> program(const Words& command, const Variables& variables = {}) {
  return [=]() -> std::string {
    use_variables(variables);
    std::vector<char*> words(command.size() + 1);
    for (std::size_t i = 0; i < command.size(); ++i) words[i] = const_cast<char*>(command[i].c_str());
    execvp(command.front().c_str(), words.data());
    throw std::runtime_error("cannot start " + command.front());
  };
}

/// Runs a function in a process and session of its own, and collects its stdout, its stderr and what it returns.
/// Its waits throw once it is older than `patience`.
class Child {
 public:
  explicit Child(const std::function<std::string()>& body, std::chrono::minutes patience = std::chrono::minutes(1))
      : deadline_(std::chrono::steady_clock::now() + patience) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) throw std::runtime_error("pipe failed");
    pipe_.reset(ends[0]);
    const detail::FileDescriptor write_end(ends[1]);
    std::fflush(nullptr);
    pid_ = fork();
    if (pid_ < 0) throw std::runtime_error("fork failed");
    if (pid_ == 0) run(body, write_end.get());
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (reaped_) return;
    kill(-pid_, SIGKILL);
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  pid_t pid() const { return pid_; }

  /// The output so far, once `text` is in it.
  const std::string& await(std::string_view text) {
    while (output_.find(text) == std::string::npos) {
      if (!read_more()) throw std::runtime_error("no \"" + std::string(text) + "\" in: " + output_);
    }
    return output_;
  }

  /// All the output. It ends only when the child and every descendant that shares its stdout have ended.
  const std::string& output() {
    while (read_more()) {
    }
    return output_;
  }

  /// Waits for the child alone. Negative for a signal.
  int exit_code() {
    while (!reaped_) {
      reaped_ = waitpid(pid_, &status_, WNOHANG) == pid_;
      if (!reaped_) pause_or_throw(-1, 1);
    }
    return WIFSIGNALED(status_) ? -WTERMSIG(status_) : WEXITSTATUS(status_);
  }

 private:
  [[noreturn]] static void run(const std::function<std::string()>& body, int output) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGPIPE}) std::signal(signal, SIG_DFL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    int code = 0;
    try {
      std::fputs(body().c_str(), stdout);
    } catch (const std::exception& error) {
      std::printf("uncaught: %s", error.what());
      code = 1;
    }
    std::fflush(stdout);
    _exit(code);
  }

  bool pause_or_throw(int fd, int milliseconds) const {
    if (std::chrono::steady_clock::now() > deadline_) throw std::runtime_error("a child hangs after: " + output_);
    pollfd entry{fd, POLLIN, 0};
    return poll(&entry, 1, milliseconds) > 0;
  }

  bool read_more() {
    if (!pause_or_throw(pipe_.get(), 100)) return true;
    char chunk[4096];
    const ssize_t count = read(pipe_.get(), chunk, sizeof chunk);
    if (count > 0) output_.append(chunk, static_cast<std::size_t>(count));
    return count > 0;
  }

  std::chrono::steady_clock::time_point deadline_;
  detail::FileDescriptor pipe_;
  std::string output_;
  pid_t pid_ = 0;
  int status_ = 0;
  bool reaped_ = false;
};

}  // namespace dictcomm::test_process

/// Needs <gtest/gtest.h>.
#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, std::string(part), std::string(text))
#define EXPECT_LACKS(text, part) EXPECT_PRED_FORMAT2(::testing::IsNotSubstring, std::string(part), std::string(text))
