#include "tools/launcher/supervisor.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <map>

#include "base/process.hpp"
#include "base/rank_list.hpp"
#include "tools/launcher/processes.hpp"
#include "tools/launcher/rank_output.hpp"
#include "tools/launcher/stand_in.hpp"

namespace dictcomm::detail {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// For processes that outlive the last rank, such as a `tee` with output still to write.
constexpr milliseconds kLeftoverGrace{200};
// Adopting an orphan raises no signal, so an ending job looks for them this often.
constexpr int kTickMilliseconds = 20;
constexpr int kStandInMilliseconds = 200;
// However short --kill-after is, a reader has this long to take the last words of a job.
constexpr milliseconds kLeastPatience{1000};

class Supervisor {
 public:
  Supervisor(const RunOptions& options, const FileDescriptor& relay) : options_(options), relay_(relay) {
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    child_ended_.reset(checked(signalfd(-1, &child_ended, SFD_NONBLOCK | SFD_CLOEXEC), "signalfd"));
    adopt_orphans();
  }

  int run(const sigset_t& rank_mask) {
    const int code = detector(rank_mask);
    kill_descendants({});
    return deliver_output(code);
  }

 private:
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  // Returns once no child is left, or once it is time to kill those that are.
  int detector(const sigset_t& rank_mask) {
    if (const int code = start_ranks(rank_mask)) return code;
    // Out of reach of a SIGKILL to the job's process group, which would miss descendants that have left it.
    checked(setsid(), "setsid");
    while (reap()) {
      if (Clock::now() >= kill_at_) return give_up();
      if (Clock::now() >= terminate_at_) terminate();
      if (!running_.empty()) stand_in_.work();
      end_ranks_left_out();
      const int idle_wait = stand_in_.has_work() ? kStandInMilliseconds : -1;
      pollfd entries[] = {{relay_.get(), POLLIN, 0}, {child_ended_.get(), POLLIN, 0}};
      output_.poll_beside(entries, std::min(terminate_at_, kill_at_) == kNever ? idle_wait : kTickMilliseconds);
      if (entries[0].revents == 0) continue;
      RelayedSignal signal{};
      if (read(relay_.get(), &signal, sizeof signal) != sizeof signal) return kLauncherFailed;
      pass_on(signal);
    }
    if (exit_code_ != 0 || failed_.empty()) return exit_code_;
    if (finished_ == 0) return last_failure_;  // only other hosts can tell whether the job has gone on
    std::ranges::sort(failed_);
    output_.report(fmt::format("finished without {}", rank_list(failed_)));
    return 0;
  }

  bool are_all_stopped() const {
    return !running_.empty() && std::ranges::all_of(running_, [](const auto& rank) { return is_stopped(rank.first); });
  }

  // Ranks that were stopped as the last of the others came to an end have been left out, and nothing else would ever
  // end them. A job that is suspended as a whole is not like that, even if a rank is killed meanwhile.
  void note_ranks_left_out(int status) {
    const bool was_killed = WIFSIGNALED(status) && (WTERMSIG(status) == SIGKILL || WTERMSIG(status) == SIGTERM);
    const bool are_needed = options_.min_ranks == 0 || (finished_ != 0 && !can_spare(running_.size()));
    if (!was_killed && !are_needed && are_all_stopped()) left_out_until_ = Clock::now() + options_.grace;
  }

  void end_ranks_left_out() {
    if (left_out_until_ != kNever && !are_all_stopped()) left_out_until_ = kNever;
    if (Clock::now() < left_out_until_) return;
    output_.report(fmt::format("sending SIGKILL to stopped {}", running_ranks()));
    for (const auto& [pid, rank] : running_) kill(pid, SIGKILL);
    left_out_until_ = kNever;
  }

  // As far as this host can tell. The ranks know of the others, and their recover() keeps to the same limit.
  bool can_spare(std::size_t more) const {
    return options_.min_ranks != 0 && size_ - std::ssize(failed_) - static_cast<int>(more) >= options_.min_ranks;
  }

  // A job that has succeeded waits for its reader, as any program does. Any other gives up on one that takes nothing.
  int deliver_output(int code) {
    output_.close();
    const Clock::time_point start = Clock::now();
    const milliseconds patience = std::max(options_.kill_after, kLeastPatience);
    for (pollfd entry{relay_.get(), POLLIN, 0}; !output_.is_delivered();) {
      if ((code != 0 || stop_signal_ != 0) && Clock::now() > std::max(start, output_.last_progress()) + patience)
        return code != 0 ? code : 128 + stop_signal_;
      output_.poll_beside({&entry, 1}, kStandInMilliseconds);
      if (entry.revents == 0) continue;
      RelayedSignal signal{};
      if (read(relay_.get(), &signal, sizeof signal) != sizeof signal) return kLauncherFailed;
      // The first may be the very Ctrl-C that has ended the ranks, whose last words must still go out.
      if (signal.stops && std::exchange(stop_signal_, signal.number) != 0) return code != 0 ? code : 128 + stop_signal_;
    }
    return code == 0 && output_.has_failed() ? kLauncherFailed : code;
  }

  // Returns 0, or the code that a shell gives for a program that it cannot start.
  int start_ranks(const sigset_t& rank_mask) {
    const std::string size = std::to_string(size_);
    // Python would hold back what it writes to a pipe, and lose it when the rank is killed.
    if (output_.is_captured()) checked(setenv("PYTHONUNBUFFERED", "1", 0), "setenv");
    if (options_.min_ranks != 0)
      checked(setenv("DICTCOMM_MIN_RANKS", std::to_string(options_.min_ranks).c_str(), 1), "setenv");
    for (int local_rank = 0; local_rank < options_.ranks; ++local_rank) {
      const int rank = options_.node_rank * options_.ranks + local_rank;
      const std::string number = std::to_string(rank);
      const Spawned child = spawn({.command = options_.command,
                                   .variables = {{"DICTCOMM_RANK", number},
                                                 {"DICTCOMM_SIZE", size},
                                                 {"DICTCOMM_RENDEZVOUS", rendezvous_},
                                                 {"DICTCOMM_TOKEN", token_},
                                                 {"RANK", number},
                                                 {"WORLD_SIZE", size},
                                                 {"LOCAL_RANK", std::to_string(local_rank)},
                                                 {"LOCAL_WORLD_SIZE", std::to_string(options_.ranks)}},
                                   .keeps_stdin = rank == 0,
                                   .signal_mask = rank_mask,
                                   .output = output_.connect(local_rank)});
      if (child.exec_error != 0) {
        output_.report(
            fmt::format("cannot start \"{}\": {}", options_.command.front(), std::strerror(child.exec_error)));
        return child.exec_error == ENOENT ? 127 : 126;
      }
      running_[child.pid] = rank;
    }
    return 0;
  }

  // False once there is no child left.
  bool reap() {
    // waitpid(-1) goes by age, but a pending SIGCHLD still names the first child to have ended.
    int status = 0;
    if (signalfd_siginfo info{}; read(child_ended_.get(), &info, sizeof info) > 0) {
      const auto first = static_cast<pid_t>(info.ssi_pid);
      if (running_.contains(first) && waitpid(first, &status, WNOHANG) == first) ended(first, status);
    }
    pid_t pid = 0;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) ended(pid, status);
    return pid == 0;
  }

  void ended(pid_t pid, int status) {
    const bool terminated = terminated_.erase(pid) != 0;
    const auto entry = running_.extract(pid);
    if (entry.empty()) return;
    if (running_.empty()) terminate_at_ = std::min(terminate_at_, Clock::now() + kLeftoverGrace);
    // Survivors that are to keep going may meet again without this rank, or wait for its replacement.
    if (!options_.keep_going) stand_in_.add(entry.mapped(), describe_end(status));
    finished_ += status == 0 ? 1 : 0;
    note_ranks_left_out(status);
    if (status == 0) return;

    const bool as_asked =
        WIFSIGNALED(status) && (WTERMSIG(status) == stop_signal_ || (terminated && WTERMSIG(status) == SIGTERM));
    if (!as_asked)
      output_.report(fmt::format("rank {} (pid {}) {}", entry.mapped(), pid, describe_end(status)),
                     entry.mapped() % options_.ranks);
    if (exit_code_ != 0) return;
    last_failure_ = exit_code(status);
    const bool is_spared = stop_signal_ == 0 && can_spare(1);
    failed_.push_back(entry.mapped());
    if (is_spared) return;
    exit_code_ = last_failure_;
    if (stop_signal_ == 0 && options_.min_ranks != 0)
      output_.report(fmt::format("fewer ranks are left than --min-ranks {}", options_.min_ranks));
    // After a stop signal the others are already on their way out, and may be saving their work.
    if (stop_signal_ == 0 && !options_.keep_going)
      terminate_at_ = std::min(terminate_at_, Clock::now() + options_.grace);
  }

  void pass_on(const RelayedSignal& signal) {
    for (const auto& [pid, rank] : running_) {
      if (!signal.typed || getpgid(pid) != launcher_group_) kill(pid, signal.number);
      if (signal.stops) kill(pid, SIGCONT);  // a stopped process acts on no other signal
    }
    if (!signal.stops) return;
    const bool insisting = signal.typed && stop_signal_ != 0;
    kill_at_ = std::min(kill_at_, Clock::now() + (insisting ? milliseconds(0) : options_.kill_after));
    if (stop_signal_ == 0) output_.report(fmt::format("stopping on {}", signal_name(signal.number)));
    stop_signal_ = signal.number;
  }

  // Each child gets one SIGTERM. Its own children get theirs when it has ended and they are adopted.
  void terminate() {
    if (terminated_.empty() && !running_.empty()) output_.report(fmt::format("sending SIGTERM to {}", running_ranks()));
    kill_at_ = std::min(kill_at_, Clock::now() + options_.kill_after);
    std::set<pid_t> targets = children();
    for (const auto& [pid, rank] : running_) targets.insert(pid);  // even where /proc is not mounted
    for (const pid_t pid : targets) {
      if (!terminated_.insert(pid).second) continue;
      kill(pid, SIGTERM);
      kill(pid, SIGCONT);
    }
  }

  int give_up() {
    if (running_.empty()) return exit_code_;
    output_.report(fmt::format("sending SIGKILL to {}", running_ranks()));
    return exit_code_ != 0 ? exit_code_ : 128 + stop_signal_;
  }

  std::string running_ranks() const {
    std::vector<int> ranks;
    ranks.reserve(running_.size());
    for (const auto& [pid, rank] : running_) ranks.push_back(rank);
    std::sort(ranks.begin(), ranks.end());
    return rank_list(ranks);
  }

  const RunOptions& options_;
  const FileDescriptor& relay_;
  // Any user can list the names of local sockets, so the token is a second secret.
  const std::string rendezvous_ = options_.rendezvous.empty() ? "@dictcomm-" + random_token() : options_.rendezvous;
  const std::string token_ = options_.token.empty() ? random_token() : options_.token;
  const int size_ = options_.nodes * options_.ranks;
  StandIn stand_in_{parse_meeting_point(rendezvous_).value(), token_, size_};
  RankOutput output_{options_};
  FileDescriptor child_ended_;
  pid_t launcher_group_ = getpgrp();
  std::map<pid_t, int> running_;  // the rank of each
  std::set<pid_t> terminated_;
  Clock::time_point terminate_at_ = kNever;
  Clock::time_point kill_at_ = kNever;
  int stop_signal_ = 0;
  int exit_code_ = 0;
  int finished_ = 0;  // ranks that have exited with 0
  std::vector<int> failed_;
  int last_failure_ = 0;  // its exit code
  Clock::time_point left_out_until_ = kNever;
};

}  // namespace

int supervise(const RunOptions& options, const FileDescriptor& relay, const sigset_t& rank_mask) {
  return Supervisor(options, relay).run(rank_mask);
}

}  // namespace dictcomm::detail
