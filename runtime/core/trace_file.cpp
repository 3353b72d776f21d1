#include "runtime/core/trace_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <set>
#include <thread>

#include <dictcomm/error.hpp>

#include "serialization/describe.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::string_view kEnd = "\n]\n";
constexpr std::size_t kMostUnwrittenBytes = std::size_t{64} << 20;
constexpr std::chrono::milliseconds kPatience{100};
constexpr std::chrono::milliseconds kLastPatience{1000};

[[noreturn]] void refuse(const std::string& path, const char* why) {
  throw Error(
      Errc::invalid_argument,
      fmt::format("cannot write the trace to {}: {}; correct DICTCOMM_TRACE or Config::trace", quote(path), why));
}

}  // namespace

TraceFile::TraceFile(const std::string& path)
    : path_(path), file_(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666)) {
  struct stat status {};
  if (!file_ || fstat(file_.get(), &status) != 0) refuse(path, std::strerror(errno));
  if (!S_ISREG(status.st_mode)) refuse(path, "it is no regular file");
}

TraceFile::~TraceFile() { flush(kLastPatience); }

void TraceFile::start(bool is_first_on_host) {
  static std::mutex mutex;
  static std::set<std::string> started;
  const std::lock_guard lock(mutex);
  if (started.insert(path_).second && is_first_on_host && ftruncate(file_.get(), 0) != 0)
    refuse(path_, std::strerror(errno));
}

int TraceFile::add(const std::string& event) {
  const std::lock_guard lock(mutex_);
  if (unwritten_.size() > kMostUnwrittenBytes) return EWOULDBLOCK;
  // A lock that could not be had last time belongs to a rank that is stopped.
  const auto patience = unwritten_.empty() ? kPatience : std::chrono::milliseconds(0);
  unwritten_ += ",\n" + event;
  return flush(patience);
}

int TraceFile::flush(std::chrono::milliseconds patience) {
  if (unwritten_.empty()) return 0;
  const auto until = std::chrono::steady_clock::now() + patience;
  while (flock(file_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return errno;
    if (std::chrono::steady_clock::now() >= until) return 0;
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  const off_t size = lseek(file_.get(), 0, SEEK_END);
  const bool is_first = size < std::ssize(kEnd);
  if (is_first) unwritten_[0] = '[';
  unwritten_ += kEnd;
  const ssize_t written =
      pwrite(file_.get(), unwritten_.data(), unwritten_.size(), is_first ? 0 : size - std::ssize(kEnd));
  const int error = written == std::ssize(unwritten_) ? 0 : written < 0 ? errno : ENOSPC;
  flock(file_.get(), LOCK_UN);
  unwritten_.clear();
  return error;
}

}  // namespace dictcomm::detail
