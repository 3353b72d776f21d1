#include "bench/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

namespace dictcomm::bench {
namespace {

std::string duration(double seconds) {
  return seconds < 1e-3 ? fmt::format("{:.2f} us", seconds * 1e6) : fmt::format("{:.2f} ms", seconds * 1e3);
}

// For each repetition, the median time of one peer over that of another.
std::vector<double> ratios(const Result& result, Peer above, Peer below) {
  std::vector<double> values(result.batches[above].size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = quantile(result.batches[above][i].seconds, 0.5) / quantile(result.batches[below][i].seconds, 0.5);
  }
  return values;
}

std::string describe(const std::vector<double>& values) {
  return fmt::format("{:.2f}x ({:.2f}-{:.2f})", quantile(values, 0.5), quantile(values, 0), quantile(values, 1));
}

}  // namespace

void print_times(const Result& result, bool with_heading) {
  constexpr const char* kRow = "{:<24}{:<12}{:>8}{:>12}{:>12}{:>8}\n";
  if (with_heading) fmt::print(kRow, "workload", "peer", "calls", "p50", "p99", "wrong");
  for (int peer = 0; peer < kPeers; ++peer) {
    if (result.batches[peer].empty()) continue;
    std::vector<double> all;
    for (const Batch& batch : result.batches[peer]) all.insert(all.end(), batch.seconds.begin(), batch.seconds.end());
    fmt::print(kRow, result.workload, kPeerNames[peer], all.size(), duration(quantile(all, 0.5)),
               duration(quantile(all, 0.99)), result.wrong[peer]);
  }
  std::fflush(stdout);
}

void print_marks(const std::vector<Result>& results, const std::optional<Memory>& memory, bool judged) {
  constexpr const char* kRow = "{:<24}{:<24}{:<28}{:<14}{}\n";
  const auto row = [&](const std::string& workload, const char* what, const std::string& value,
                       const std::string& mark = {}, bool met = false) {
    const char* verdict = met ? "met" : "MISSED";
    fmt::print(kRow, workload, what, value, mark, judged && !mark.empty() ? verdict : "");
  };
  fmt::print("\n");
  fmt::print(kRow, "workload", "measure", "median (range)", "mark", "");
  for (const Result& result : results) {
    const auto compare = [&](Peer above, Peer below, std::optional<double> mark) {
      if (result.batches[above].empty() || result.batches[below].empty()) return;
      const std::vector<double> values = ratios(result, above, below);
      const double median = quantile(values, 0.5);
      row(result.workload, fmt::format("{} / {}", kPeerNames[above], kPeerNames[below]).c_str(), describe(values),
          mark ? fmt::format("{} {}x", above == ours ? "<=" : ">=", *mark) : "",
          mark && (above == ours ? median <= *mark : median >= *mark));
    };
    compare(ours, mpi, result.marks.times_mpi);
    compare(mpi_cereal, ours, result.marks.faster_than_cereal);
    compare(ours, ours_in_f32, result.marks.times_f32);
    compare(ours, gloo, {});
    compare(ours, floor, {});
    if (!result.marks.one_round) continue;
    row(result.workload, "rounds a call", fmt::format("{:g}", result.rounds / result.calls), "1",
        result.rounds == result.calls);
    row(result.workload, "negotiations a call", fmt::format("{:g}", result.negotiations / result.calls), "0",
        result.negotiations == 0);
  }
  if (memory) {
    const double allowed_mib = memory->input_mib + memory->output_mib + 64;
    row("features", "peak memory", fmt::format("{:.0f} MiB, {} wrong", memory->peak_mib, memory->wrong),
        fmt::format("<= {:.0f} MiB", allowed_mib), memory->peak_mib <= allowed_mib);
  }
  if (!judged) fmt::print("\nThe marks are judged only in a full run at 2 ranks on one host.\n");
}

}  // namespace dictcomm::bench
