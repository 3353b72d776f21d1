#pragma once
#include <pthread.h>
#include <sys/types.h>

#include <csignal>
#include <string>

#include "base/file_descriptor.hpp"

namespace dictcomm::detail {

/// Counts the forks that led to this process, from the first call on. A change means that this is a child.
unsigned fork_count();

/// 128 bits that nobody can guess, in hexadecimal.
std::string random_token();

/// The process at the other end of a local socket.
class PeerProcess {
 public:
  PeerProcess() = default;
  /// Stays empty for any other socket.
  explicit PeerProcess(int socket);

  /// Once its socket has closed: "was killed by signal 9 (Killed)" or "exited with status 3"; empty if unknown.
  std::string fate() const;

 private:
  pid_t pid_ = 0;
  FileDescriptor handle_;  // which outlives the id
};

/// Threads started while this lives take none of the program's signals.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace dictcomm::detail
