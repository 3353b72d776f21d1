// `dictcomm run` is two processes, since one that gets SIGKILL cannot clean up after itself:
//
//   launcher ── supervisor ── ranks ── whatever they start
//
// The launcher is the process that the user sees, and only relays signals. The supervisor starts, watches and ends
// the ranks. Both adopt orphans, so whichever outlives the other can find and kill everything below.
//
// The ranks stay in the launcher's process group, so that the terminal treats the job as one program: rank 0 can
// read from it, and Ctrl-C and Ctrl-Z go to every process directly.
#pragma once
#include <chrono>
#include <string>
#include <vector>

namespace dictcomm::detail {

/// The exit code for a fault of the launcher itself, as `env` and `timeout` have it.
constexpr int kLauncherFailed = 125;

struct RunOptions {
  int ranks = 1;  ///< on each host
  int nodes = 1;
  int node_rank = 0;
  std::string rendezvous;  ///< empty for a local socket with a random name
  std::string token;       ///< empty for a random one
  bool keep_going = false;
  int min_ranks = 0;  ///< in the whole job; 0 if no rank may fail
  bool tag_output = false;
  std::string log_dir;  ///< empty for no logs
  std::vector<std::string> command;
  std::chrono::milliseconds grace{2000};
  std::chrono::milliseconds kill_after{5000};
};

/// Runs the job until none of its processes is left, and returns the exit code. It forks and takes over this
/// process's signals, so call it once, from a program with one thread.
int run_job(const RunOptions& options);

}  // namespace dictcomm::detail
