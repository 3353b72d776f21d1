#include "tools/launcher/run.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/wait.h>

#include <exception>

#include "tools/launcher/processes.hpp"
#include "tools/launcher/supervisor.hpp"

namespace dictcomm::detail {
namespace {

constexpr int kStopSignals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};

// A stop signal that was ignored at the start, as under nohup, is passed on but stops nothing.
bool asks_to_stop(int signal) {
  struct sigaction action {};
  sigaction(signal, nullptr, &action);
  return signal != SIGUSR1 && signal != SIGUSR2 && action.sa_handler != SIG_IGN;
}

// Returns the supervisor's wait status.
int relay_signals(const sigset_t& signals, pid_t supervisor, const FileDescriptor& pipe, bool& was_interrupted) {
  int status = 0;
  while (checked(waitpid(supervisor, &status, WNOHANG), "waitpid") == 0) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&signals, &info);
    if (signal < 0 || signal == SIGCHLD) continue;
    const bool typed = info.si_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
    const RelayedSignal relayed{signal, asks_to_stop(signal), typed};
    was_interrupted |= typed && relayed.stops && signal == SIGINT;
    // This fails only if the supervisor has ended, which the next waitpid shows.
    [[maybe_unused]] const ssize_t written = write(pipe.get(), &relayed, sizeof relayed);
  }
  return status;
}

}  // namespace

int run_job(const RunOptions& options) {
  // Pipes must not land on the numbers of closed standard streams.
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) checked(open("/dev/null", O_RDWR), "open /dev/null");
  }
  struct sigaction on_child {};
  on_child.sa_handler = SIG_DFL;  // an inherited SIG_IGN would discard exit codes
  on_child.sa_flags = SA_NOCLDSTOP;
  sigaction(SIGCHLD, &on_child, nullptr);

  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : kStopSignals) sigaddset(&signals, signal);
  for (const int signal : {SIGUSR1, SIGUSR2, SIGCHLD}) sigaddset(&signals, signal);
  sigset_t blocked = signals;
  sigaddset(&blocked, SIGPIPE);  // a closed stderr must not interrupt the clean-up
  sigset_t original;
  sigprocmask(SIG_BLOCK, &blocked, &original);

  const std::set<pid_t> not_ours = children();  // a shell that execs this program leaves it its children
  adopt_orphans();
  Pipe relay;
  const pid_t supervisor = checked(fork(), "fork");
  if (supervisor == 0) {
    relay.write_end.reset();
    int code = kLauncherFailed;
    try {
      code = supervise(options, relay.read_end, original);
    } catch (const std::exception& error) {
      report(error.what());
      kill_descendants({});
    }
    _exit(code);
  }
  relay.read_end.reset();
  bool was_interrupted = false;
  const int status = relay_signals(signals, supervisor, relay.write_end, was_interrupted);
  if (WIFSIGNALED(status)) {
    report(fmt::format("the supervising process {}; killing the ranks", describe_end(status)));
    kill_descendants(not_ours);
  }
  // A shell goes on with its loop unless Ctrl-C has killed the command.
  if (was_interrupted && exit_code(status) == 128 + SIGINT) {
    raise(SIGINT);
    sigprocmask(SIG_SETMASK, &original, nullptr);
  }
  return exit_code(status);
}

}  // namespace dictcomm::detail
