#include "base/process.hpp"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <optional>
#include <random>

namespace dictcomm::detail {
namespace {

/// The last field of /proc/PID/stat, which is there until the process is reaped. It is 0 while the process runs.
std::optional<int> status_before_reaping(pid_t pid) {
  std::string line;
  if (!std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line)) return std::nullopt;
  const auto status = static_cast<int>(std::strtol(line.c_str() + line.rfind(' ') + 1, nullptr, 10));
  return status != 0 ? std::optional(status) : std::nullopt;
}

/// PIDFD_GET_INFO, which has this from Linux 6.15 on.
std::optional<int> status_after_reaping(int handle) {
  constexpr std::uint64_t kExitInfo = 8;
  struct Info {
    std::uint64_t mask;
    std::uint32_t others[13];
    std::int32_t status;
  } info{kExitInfo, {}, 0};
  if (ioctl(handle, _IOWR(0xff, 11, Info), &info) != 0 || (info.mask & kExitInfo) == 0) return std::nullopt;
  return info.status;
}

}  // namespace

unsigned fork_count() {
  static std::atomic<unsigned> forks = 0;
  [[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks.load(std::memory_order_relaxed);
}

std::string random_token() {
  std::random_device device;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", device(), device(), device(), device());
}

PeerProcess::PeerProcess(int socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 || peer.pid <= 0) return;
  pid_ = peer.pid;
  handle_.reset(static_cast<int>(syscall(SYS_pidfd_open, pid_, 0)));
}

std::string PeerProcess::fate() const {
  if (pid_ == 0) return "";
  std::optional<int> status = status_before_reaping(pid_);
  if (!status) status = status_after_reaping(handle_.get());
  if (!status) return "";
  if (!WIFSIGNALED(*status)) return fmt::format("exited with status {}", WEXITSTATUS(*status));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(*status), strsignal(WTERMSIG(*status)));
}

}  // namespace dictcomm::detail
