#pragma once
#include <csignal>

#include "base/file_descriptor.hpp"
#include "tools/launcher/run.hpp"

namespace dictcomm::detail {

/// What the launcher writes to the supervisor for each signal that it gets.
struct RelayedSignal {
  int number;
  bool stops;
  bool typed;  // at the terminal, which has sent it to the launcher's whole process group
};

/// Starts the ranks with `rank_mask` as their signal mask, and watches them. Returns the job's exit code once no
/// child is left and their output is passed on. If it throws, the caller kills them. The end of `relay` means that the
/// launcher is dead. SIGCHLD and SIGPIPE must be blocked.
int supervise(const RunOptions& options, const FileDescriptor& relay, const sigset_t& rank_mask);

}  // namespace dictcomm::detail
