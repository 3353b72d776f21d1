#include "runtime/core/journal.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>
#include <cstring>

#include "runtime/core/json.hpp"
#include "runtime/core/world.hpp"

namespace dictcomm::detail {
namespace {

double microseconds(std::chrono::nanoseconds time) { return static_cast<double>(time.count()) / 1e3; }

}  // namespace

void log_line(std::string_view level, std::string_view text) {
  const std::string line = fmt::format("dictcomm: {}: {}\n", level, text);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

std::unique_ptr<Journal> Journal::open(const Settings& settings) {
  if (settings.log <= LogLevel::warn && settings.trace.empty()) return nullptr;
  auto journal = std::make_unique<Journal>();
  journal->level_ = settings.log;
  if (!settings.trace.empty()) journal->trace_ = std::make_shared<TraceFile>(settings.trace);
  return journal;
}

std::unique_ptr<Journal> Journal::for_group(int color) const {
  auto journal = std::make_unique<Journal>(*this);
  journal->group_ += fmt::format(", color {}", color);
  return journal;
}

void Journal::placed(int rank, int local_rank) {
  static const int kFirstRank = rank;
  job_rank_ = kFirstRank;
  if (trace_) trace_->start(local_rank == 0);
}

void Journal::connected(const World& world, const Stats& stats) {
  static std::atomic<int> tracks = 0;
  track_ = ++tracks;
  if (level_ >= LogLevel::info) {
    std::string paths;
    for (int peer = 0; peer < world.size; ++peer) {
      if (peer != world.rank && !stats.paths[peer].empty())
        paths += fmt::format("; to {}: {}", peer, stats.paths[peer]);
    }
    log_line("info",
             fmt::format("{}{}: connected as one of {}{}", world.name({world.rank}), group_, world.size, paths));
  }
  const auto name = [&](const char* what, const std::string& text) {
    trace(world, fmt::format(R"("ph": "M", "name": "{}_name", "args": {{"name": {}}})", what, json_string(text)));
  };
  if (track_ == 1) name("process", world.name({world.rank}));
  name("thread", fmt::format("rank {} of {}{}", world.rank, world.size, group_));
}

void Journal::begin(const Stats& totals) {
  before_ = totals;
  start_by_the_calendar_ = std::chrono::system_clock::now();
  start_ = std::chrono::steady_clock::now();
}

void Journal::end(const World& world, const Entry& entry, const Stats& totals) {
  const double duration = microseconds(std::chrono::steady_clock::now() - start_);
  const double waited = microseconds(totals.waited - before_.waited);
  const auto spent = [&](std::uint64_t Stats::*counter) { return totals.*counter - before_.*counter; };
  const bool has_failed = !entry.error.empty();
  if (level_ >= (has_failed ? LogLevel::info : LogLevel::debug)) {
    log_line(
        has_failed ? "info" : "debug",
        fmt::format("rank {}{}: {}: {:.1f} us, waited {:.1f} us, rounds {}, sent {} B, received {} B{}{}{}", world.rank,
                    group_, entry.title, duration, waited, spent(&Stats::rounds), spent(&Stats::bytes_sent),
                    spent(&Stats::bytes_received), spent(&Stats::negotiations) != 0 ? ", new keys" : "",
                    has_failed ? "; failed: " : "", entry.error));
  }
  if (!trace_) return;
  const std::int64_t start = std::chrono::nanoseconds(start_by_the_calendar_.time_since_epoch()).count();
  trace(world,
        fmt::format(R"("ph": "X", "name": "{}", "ts": {}.{:03}, "dur": {:.3f}, "args": {{"call": {}, "label": {}, )"
                    R"("site": {}, "waited_us": {:.3f}, "rounds": {}, "bytes_sent": {}, "bytes_received": {}, )"
                    R"("negotiations": {}{}}})",
                    entry.kind, start / 1000, start % 1000, duration, entry.number, json_string(entry.label),
                    json_string(entry.site), waited, spent(&Stats::rounds), spent(&Stats::bytes_sent),
                    spent(&Stats::bytes_received), spent(&Stats::negotiations),
                    has_failed ? R"(, "error": )" + json_string(entry.error) : ""));
}

void Journal::trace(const World& world, const std::string& fields) {
  if (!trace_) return;
  // Perfetto takes process 0 for the kernel, and a thread's id to be unique among all processes.
  const int process = job_rank_ + 1;
  const int error =
      trace_->add(fmt::format(R"({{"pid": {}, "tid": {}, {}}})", process, process * 1000 + track_, fields));
  if (error == 0) return;
  trace_.reset();
  world.warn(fmt::format("the trace of rank {} ends here: {}", job_rank_, std::strerror(error)));
}

}  // namespace dictcomm::detail
