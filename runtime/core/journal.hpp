#pragma once
#include <chrono>
#include <memory>
#include <string>
#include <string_view>

#include <dictcomm/results.hpp>

#include "base/settings.hpp"
#include "runtime/core/trace_file.hpp"

namespace dictcomm::detail {

struct World;

/// One line on stderr, in one write, so that the lines of different ranks do not mix.
void log_line(std::string_view level, std::string_view text);

/// Tells what one communicator does: in log lines, and in the trace.
class Journal {
 public:
  struct Entry {
    std::string_view kind;
    std::string_view label;
    std::uint64_t number;
    std::string site;
    std::string title;
    std::string_view error;  ///< empty if there was none
  };

  /// Null if the settings ask for nothing. Throws `invalid_argument`.
  static std::unique_ptr<Journal> open(const Settings& settings);
  /// For a communicator that is split off this one.
  std::unique_ptr<Journal> for_group(int color) const;

  /// To be called before the ranks' last exchange in connect(), which is that of a new Group.
  void placed(int rank, int local_rank);
  void connected(const World& world, const Stats& stats);
  void begin(const Stats& totals);
  void end(const World& world, const Entry& entry, const Stats& totals);

 private:
  struct Event;  // JSON, which is slow to compile and so stays out of this header

  void trace(const World& world, Event event);

  LogLevel level_ = LogLevel::warn;
  std::shared_ptr<TraceFile> trace_;
  int job_rank_ = -1;  // in this process's first communicator
  std::string group_;  // such as ", color 1"
  int track_ = 0;
  Stats before_;
  std::chrono::steady_clock::time_point start_;
  std::chrono::system_clock::time_point start_by_the_calendar_;
};

}  // namespace dictcomm::detail
