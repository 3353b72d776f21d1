#pragma once
#include <chrono>
#include <memory>
#include <string_view>

#include "base/file_descriptor.hpp"

namespace dictcomm::detail {

/// The launcher's stdout or stderr, behind a queue. Other programs share that descriptor, so it can't be made
/// non-blocking; a thread writes to it, and only that thread ever waits for the reader.
class Console {
 public:
  using Clock = std::chrono::steady_clock;

  /// `changed` is an eventfd, which is raised whenever the queue has been taken or written, or writing has failed.
  /// SIGPIPE must be blocked. The thread ends with the process.
  Console(int descriptor, std::shared_ptr<const FileDescriptor> changed);

  /// Never waits. Each line of `text` starts with `tag`. If another `writer` has left a line open, that is ended first.
  void write(const void* writer, std::string_view tag, std::string_view text);
  /// Ends the line, if this writer has left it open.
  void end_line(const void* writer);

  bool is_terminal() const { return is_terminal_; }
  bool is_full() const;
  /// Whether all has been written, or never will be.
  bool is_idle() const;
  /// The errno that has ended all writing, or 0.
  int error() const;
  Clock::time_point last_progress() const;

 private:
  struct Queue;

  std::shared_ptr<Queue> queue_;
  bool is_terminal_;
  const void* open_line_ = nullptr;  // its writer
};

}  // namespace dictcomm::detail
