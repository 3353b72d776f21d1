#pragma once
#include <chrono>
#include <mutex>
#include <string>

#include "base/file_descriptor.hpp"

namespace dictcomm::detail {

/// A JSON array of trace events that the ranks add to under a lock. It is whole after each addition, so a crash loses
/// nothing. Any thread may use it.
class TraceFile {
 public:
  /// Throws `invalid_argument` if the file cannot be written.
  explicit TraceFile(const std::string& path);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  /// At a process's first connect(), one rank on each host drops an earlier job's events. None may have added any yet.
  void start(bool is_first_on_host);
  /// Waits only briefly for another rank's lock, and else keeps the event for the next time. Returns an errno or 0.
  int add(const std::string& event);

 private:
  int flush(std::chrono::milliseconds patience);

  const std::string path_;
  FileDescriptor file_;
  std::mutex mutex_;
  std::string unwritten_;  // each event with a comma before it
};

}  // namespace dictcomm::detail
