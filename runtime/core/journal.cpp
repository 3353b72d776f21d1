#include "runtime/core/journal.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <nlohmann/json.hpp>

#include "runtime/core/world.hpp"

namespace dictcomm::detail {
namespace {

using Json = nlohmann::ordered_json;

double microseconds(std::chrono::nanoseconds time) { return static_cast<double>(time.count()) / 1e3; }

}  // namespace

struct Journal::Event {
  Json fields;
  std::chrono::nanoseconds start{};  // since the epoch; none for an event that only names a track
};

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
    const std::string lost = world.lost.empty() ? "" : ", having lost the original " + rank_list(world.lost);
    log_line("info", fmt::format("{}{}: connected as one of {}{}{}", world.name({world.rank}), group_, world.size, lost,
                                 paths));
  }
  const auto name = [&](const char* what, const std::string& text) {
    trace(world, {Json{{"ph", "M"}, {"name", what}, {"args", {{"name", text}}}}});
  };
  if (track_ == 1) name("process_name", world.name({world.rank}));
  name("thread_name", fmt::format("rank {} of {}{}", world.rank, world.size, group_));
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
  Json details{{"call", entry.number},
               {"label", entry.label},
               {"site", entry.site},
               {"waited_us", waited},
               {"rounds", spent(&Stats::rounds)},
               {"bytes_sent", spent(&Stats::bytes_sent)},
               {"bytes_received", spent(&Stats::bytes_received)},
               {"negotiations", spent(&Stats::negotiations)}};
  if (has_failed) details["error"] = entry.error;
  trace(world, {Json{{"ph", "X"}, {"name", entry.kind}, {"dur", duration}, {"args", details}},
                start_by_the_calendar_.time_since_epoch()});
}

void Journal::trace(const World& world, Event event) {
  if (!trace_) return;
  // Perfetto takes process 0 for the kernel, and a thread's id to be unique among all processes.
  event.fields["pid"] = job_rank_ + 1;
  event.fields["tid"] = (job_rank_ + 1) * 1000 + track_;
  std::string text = event.fields.dump(-1, ' ', false, Json::error_handler_t::replace);  // labels hold any bytes
  // A double has too few digits for this time, and would be written with an exponent.
  if (const std::int64_t start = event.start.count(); start != 0)
    text.insert(1, fmt::format(R"("ts":{}.{:03},)", start / 1000, start % 1000));
  const int error = trace_->add(text);
  if (error == 0) return;
  trace_.reset();
  world.warn(fmt::format("the trace of rank {} ends here: {}", job_rank_, std::strerror(error)));
}

}  // namespace dictcomm::detail
