#include <fmt/format.h>

#include <map>

#include "base/rank_list.hpp"
#include "tools/doctor/print.hpp"

namespace dictcomm::detail::doctor {
namespace {

std::string versions(const Report& report) {
  std::map<std::string, std::vector<int>> users;
  for (int rank = 0; rank < std::ssize(report.ranks); ++rank) {
    const RankFacts& facts = report.ranks[rank];
    const std::string driver = facts.driver.empty() ? "" : "; NVIDIA driver " + facts.driver;
    users[fmt::format("dictcomm {}; UCX {}; {}{}", facts.version, facts.ucx, facts.cuda, driver)].push_back(rank);
  }
  std::string text;
  for (const auto& [line, ranks] : users) text += (users.size() == 1 ? "" : rank_list(ranks) + ": ") + line + '\n';
  return text;
}

std::string columns(const std::optional<Measurement>& found) {
  if (!found) return fmt::format("{:>10} {:>8} {:7}", "-", "-", "-");
  return fmt::format("{:10.2f} {:8.2f} {:7}", found->latency_us, found->gb_per_s, found->intact ? "intact" : "DAMAGED");
}

std::string pair_tables(const Report& report) {
  const auto heading = [](const char* memory, const char* path) {
    return fmt::format("\n{}\nfrom   to latency/us     GB/s data     {}\n", memory, path);
  };
  std::string host;
  std::string device;
  for (const PairFacts& pair : report.pairs) {
    host +=
        fmt::format("{:4} {:4} {}  {:5}  {}\n", pair.from, pair.to, columns(pair.host), pair.route(), pair.transport);
    if (!pair.verdict) continue;
    device += fmt::format("{:4} {:4} {}  {}{}\n", pair.from, pair.to, columns(pair.device), pair.device_path,
                          pair.verdict == Verdict::direct ? fmt::format(": {}", reason(*pair.verdict)) : "");
  }
  if (host.empty()) return "";
  return heading("Host memory", "route  transport") + host + (device.empty() ? "" : heading("Device memory", "path")) +
         device + fmt::format("\nBandwidth is that of one message of {} KiB.\n", report.message_bytes >> 10) +
         (report.probe_ms ? fmt::format("The device probes took {:.1f} ms in all.\n", *report.probe_ms) : "");
}

}  // namespace

std::string as_text(const Report& report, const std::vector<Advice>& advice) {
  std::string text = versions(report);
  for (int rank = 0; rank < std::ssize(report.ranks); ++rank) {
    const RankFacts& facts = report.ranks[rank];
    text += fmt::format("rank {}: {}, pid {}, {}\n", rank, facts.host, facts.pid,
                        facts.gpu.empty() ? "no GPU" : fmt::format("{} ({})", facts.gpu, facts.gpu_id));
  }
  int number = 0;
  for (const std::vector<int>& ranks : report.hosts())
    text += fmt::format("host {}: {}, {}\n", number++, report.ranks[ranks[0]].host, rank_list(ranks));
  text += pair_tables(report);
  for (const Advice& item : advice) text += fmt::format("\nAdvice for {}: {}\n", rank_list(item.ranks), item.text);
  if (!text.empty()) text += '\n';
  if (!report.error.empty()) return text + "FAILED: " + report.error + '\n';
  return text + (report.is_healthy() ? "No fault found.\n" : "FAILED: data was damaged or lost.\n");
}

}  // namespace dictcomm::detail::doctor
