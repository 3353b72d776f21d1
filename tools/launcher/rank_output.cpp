#include "tools/launcher/rank_output.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "tools/launcher/processes.hpp"

namespace dictcomm::detail {
namespace {

using Clock = Console::Clock;

constexpr std::size_t kLongestHeldLine = std::size_t{1} << 20;
constexpr std::size_t kReadBytes = std::size_t{64} << 10;
// Enough to empty the largest pipe that a user may ask for, though a process that is left over may go on filling it.
constexpr int kReadsToDrain = 17;
// A person at a terminal must see a prompt or a progress bar, which end no line.
constexpr std::chrono::milliseconds kPromptDelay{200};

bool are_one_file(int first, int second) {
  struct stat a {};
  struct stat b {};
  return fstat(first, &a) == 0 && fstat(second, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

}  // namespace

RankOutput::RankOutput(const RunOptions& options) {
  if (!options.tag_output && options.log_dir.empty()) return;
  allow_more_descriptors();
  if (std::error_code error; !options.log_dir.empty()) {
    std::filesystem::create_directories(options.log_dir, error);
    if (error) throw std::system_error(error, fmt::format("--log-dir: cannot make the folder \"{}\"", options.log_dir));
  }
  changed_ = std::make_shared<FileDescriptor>(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"));
  consoles_.emplace_back(STDOUT_FILENO, changed_);
  if (!are_one_file(STDOUT_FILENO, STDERR_FILENO)) consoles_.emplace_back(STDERR_FILENO, changed_);
  for (int local_rank = 0; local_rank < options.ranks; ++local_rank) {
    const int rank = options.node_rank * options.ranks + local_rank;
    for (const auto& [console, name] : {std::pair{&consoles_.front(), "stdout"}, {&consoles_.back(), "stderr"}}) {
      Stream& stream = streams_.emplace_back(Stream{console, options.tag_output ? fmt::format("[{}] ", rank) : ""});
      if (!options.log_dir.empty()) open_log(stream, fmt::format("{}/rank-{}.{}", options.log_dir, rank, name));
    }
  }
}

void RankOutput::open_log(Stream& stream, const std::string& path) {
  // O_NONBLOCK means nothing to a file. A FIFO in its place then fails, where it would stop all supervision.
  stream.log.reset(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666));
  if (const int error = errno; !stream.log)
    throw std::system_error(error, std::generic_category(), fmt::format("--log-dir: cannot write \"{}\"", path));
  stream.log_path = path;
}

std::array<FileDescriptor, 2> RankOutput::connect(int local_rank) {
  std::array<FileDescriptor, 2> ends;
  for (int i = 0; is_captured() && i < 2; ++i) {
    Pipe pipe;
    checked(fcntl(pipe.read_end.get(), F_SETFL, O_NONBLOCK), "fcntl");
    streams_[2 * local_rank + i].pipe = std::move(pipe.read_end);
    ends[i] = std::move(pipe.write_end);
  }
  return ends;
}

void RankOutput::poll_beside(std::span<pollfd> others, int milliseconds) {
  std::vector<pollfd> entries;
  entries.reserve(streams_.size() + others.size() + 1);
  for (const Stream& stream : streams_) {
    entries.push_back({stream.console->is_full() ? -1 : stream.pipe.get(), POLLIN, 0});
    if (stream.console->is_terminal() && !stream.held.empty() && milliseconds < 0)
      milliseconds = static_cast<int>(kPromptDelay.count());
  }
  entries.push_back({changed_ ? changed_->get() : -1, POLLIN, 0});
  entries.insert(entries.end(), others.begin(), others.end());
  poll(entries.data(), entries.size(), milliseconds);
  std::ranges::copy(std::span(entries).last(others.size()), others.begin());
  if (eventfd_t count = 0; changed_) eventfd_read(changed_->get(), &count);

  for (std::size_t i = 0; i < streams_.size(); ++i) {
    Stream& stream = streams_[i];
    if (entries[i].revents != 0) read(stream);
    if (stream.console->is_terminal() && entries[i].fd >= 0 && Clock::now() - stream.held_since >= kPromptDelay)
      release(stream, stream.held.size());
    if (stream.console->error() == 0) continue;
    // The rank's next write gets SIGPIPE, as it would from the reader itself.
    drain(stream);
    close(stream);
    if (stream.console->error() != EPIPE && !has_failed_) fail("the ranks' output", stream.console->error());
  }
}

bool RankOutput::read(Stream& stream) {
  if (!stream.pipe) return false;
  std::array<char, kReadBytes> buffer;
  const ssize_t count = ::read(stream.pipe.get(), buffer.data(), buffer.size());
  if (count == 0) close(stream);
  if (count <= 0) return false;
  const std::string_view text(buffer.data(), static_cast<std::size_t>(count));
  write_log(stream, text);
  const std::size_t line_end = text.rfind('\n');
  if (stream.held.empty() || line_end != std::string_view::npos) stream.held_since = Clock::now();
  stream.held += text;
  if (line_end != std::string_view::npos) release(stream, stream.held.size() - text.size() + line_end + 1);
  if (stream.held.size() > kLongestHeldLine) release(stream, stream.held.size());
  return true;
}

void RankOutput::release(Stream& stream, std::size_t bytes) {
  stream.console->write(&stream, stream.tag, std::string_view(stream.held).substr(0, bytes));
  stream.held.erase(0, bytes);
}

void RankOutput::write_log(Stream& stream, std::string_view text) {
  while (stream.log && !text.empty()) {
    if (const ssize_t count = write(stream.log.get(), text.data(), text.size()); count > 0) {
      text.remove_prefix(static_cast<std::size_t>(count));
    } else {
      const int error = errno;
      stream.log.reset();
      fail(fmt::format("\"{}\"", stream.log_path), error);
    }
  }
}

void RankOutput::fail(const std::string& what, int error) {
  has_failed_ = true;
  report(fmt::format("cannot write {}: {}", what, std::strerror(error)));
}

void RankOutput::drain(Stream& stream) {
  int reads = 0;
  while (reads < kReadsToDrain && read(stream)) ++reads;
}

void RankOutput::close(Stream& stream) {
  release(stream, stream.held.size());
  if (!stream.tag.empty()) stream.console->end_line(&stream);
  stream.pipe.reset();
}

void RankOutput::report(std::string_view text, int local_rank) {
  if (!is_captured()) return detail::report(text);
  for (int i = 0; local_rank >= 0 && i < 2; ++i) drain(streams_[2 * local_rank + i]);
  consoles_.back().write(this, "", report_line(text));
}

void RankOutput::close() {
  for (Stream& stream : streams_) {
    drain(stream);
    close(stream);
  }
}

bool RankOutput::is_delivered() const {
  // A failure is told first, which gives stderr something more to write.
  return std::ranges::all_of(consoles_, [this](const Console& console) {
    return console.is_idle() && (console.error() == 0 || console.error() == EPIPE || has_failed_);
  });
}

Clock::time_point RankOutput::last_progress() const {
  Clock::time_point latest;
  for (const Console& console : consoles_) latest = std::max(latest, console.last_progress());
  return latest;
}

}  // namespace dictcomm::detail
