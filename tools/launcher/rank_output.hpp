#pragma once
#include <poll.h>

#include <array>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "tools/launcher/console.hpp"
#include "tools/launcher/run.hpp"

namespace dictcomm::detail {

/// Takes the ranks' stdout and stderr through pipes, and passes them on in whole lines and into the logs. Where the
/// options ask for neither tags nor logs, it has no pipes and no threads, and the ranks inherit both streams.
class RankOutput {
 public:
  /// Opens all logs, so that a bad folder is found before any rank starts. Throws std::system_error.
  explicit RankOutput(const RunOptions& options);

  bool is_captured() const { return !streams_.empty(); }
  /// The stdout and stderr to give to a rank, which are empty unless is_captured().
  std::array<FileDescriptor, 2> connect(int local_rank);

  /// As poll() on `others`, but passes output on too, and may return early. While the reader is slow the pipes are not
  /// read, so that the ranks wait for it as they would with no launcher between.
  void poll_beside(std::span<pollfd> others, int milliseconds);
  /// A line of the launcher's own. If it is about a rank, it comes after what that has written.
  void report(std::string_view text, int local_rank = -1);

  /// Takes what is left in the pipes, and closes them. After that the logs are complete.
  void close();
  /// Whether the readers have got all, or have gone.
  bool is_delivered() const;
  Console::Clock::time_point last_progress() const;
  /// Whether a write has failed, other than for a reader that has gone.
  bool has_failed() const { return has_failed_; }

 private:
  struct Stream {
    Console* console;
    std::string tag;
    std::string log_path{};
    FileDescriptor log{};
    FileDescriptor pipe{};
    std::string held{};  // a line that has not ended yet
    Console::Clock::time_point held_since{};
  };

  void open_log(Stream& stream, const std::string& path);
  void write_log(Stream& stream, std::string_view text);
  /// False if the pipe had nothing.
  bool read(Stream& stream);
  void drain(Stream& stream);
  void close(Stream& stream);
  static void release(Stream& stream, std::size_t bytes);
  void fail(const std::string& what, int error);

  std::shared_ptr<const FileDescriptor> changed_;
  std::deque<Console> consoles_;  // stdout and stderr, or one for both if they are the same file
  std::vector<Stream> streams_;   // two for each rank
  bool has_failed_ = false;
};

}  // namespace dictcomm::detail
