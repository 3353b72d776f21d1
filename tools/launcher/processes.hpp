// Starting, finding and ending child processes.
#pragma once
#include <sys/types.h>

#include <array>
#include <csignal>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/file_descriptor.hpp"

namespace dictcomm::detail {

/// A system call's result. Throws std::system_error if it is negative.
int checked(int result, const char* call);

/// One line on stderr, written at once so that the ranks' output cannot split it.
void report(std::string_view text);
std::string report_line(std::string_view text);

struct Pipe {
  Pipe();
  FileDescriptor read_end;
  FileDescriptor write_end;
};

struct SpawnOptions {
  std::vector<std::string> command;
  std::vector<std::pair<const char*, std::string>> variables;  // beyond those of this process
  bool keeps_stdin;
  sigset_t signal_mask;
  std::array<FileDescriptor, 2> output;  // for stdout and stderr; an empty one is inherited
};
struct Spawned {
  pid_t pid;
  int exec_error;  // an errno, or 0 if the program is running
};
/// Starts a child, which the kernel kills if this process dies.
Spawned spawn(SpawnOptions options);

/// Raises the limit on open files as far as it goes, for this process but not for those that it spawns.
void allow_more_descriptors();

/// From now on, a descendant whose parent ends becomes a child of this process.
void adopt_orphans();
/// The children that have not been reaped. Unlike the ids of other processes, theirs cannot be reused meanwhile.
std::set<pid_t> children();
/// Kills and reaps children, and then the orphans that they leave, until only `spared` remain.
void kill_descendants(const std::set<pid_t>& spared);

/// Whether a child is stopped by SIGSTOP, and so not from the terminal.
bool is_stopped(pid_t child);

/// "SIGTERM"
std::string signal_name(int signal);
/// From a wait status: "exited with code 3" or "was killed by SIGKILL".
std::string describe_end(int status);
/// From a wait status, as a shell has it: the exit code, or 128 + the signal.
int exit_code(int status);

}  // namespace dictcomm::detail
