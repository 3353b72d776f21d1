#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/core/json.hpp"
#include "tools/doctor/print.hpp"

namespace dictcomm::detail::doctor {
namespace {

std::string quote_or_null(std::string_view text) { return text.empty() ? "null" : json_string(text); }

std::string json(const std::optional<Measurement>& found) {
  if (!found) return "null";
  return fmt::format(R"({{"latency_us": {:.4g}, "gb_per_s": {:.4g}, "intact": {}}})", found->latency_us,
                     found->gb_per_s, found->intact);
}

std::string json(const RankFacts& rank) {
  const std::string gpu = rank.gpu.empty()
                              ? "null"
                              : fmt::format(R"({{"name": {}, "id": {}, "ucx_carries_cuda": {}}})",
                                            json_string(rank.gpu), json_string(rank.gpu_id), rank.ucx_carries_cuda);
  return fmt::format(R"({{"host": {}, "pid": {}, "dictcomm": {}, "ucx": {}, "cuda": {}, "driver": {}, "gpu": {}, )"
                     R"("iommu": {}, "shm_free_bytes": {}}})",
                     json_string(rank.host), rank.pid, json_string(rank.version), json_string(rank.ucx),
                     json_string(rank.cuda), quote_or_null(rank.driver), gpu, json_string(rank.iommu),
                     rank.shm_free_bytes);
}

std::string json(const PairFacts& pair) {
  const std::string path = !pair.verdict
                               ? "null"
                               : fmt::format(R"({{"direct": {}, "faulty": {}, "reason": {}, "description": {}}})",
                                             pair.verdict == Verdict::direct, pair.has_faulty_link(),
                                             json_string(reason(*pair.verdict)), json_string(pair.device_path));
  return fmt::format(R"({{"from": {}, "to": {}, "transport": {}, "host": {}, "device_path": {}, "device": {}}})",
                     pair.from, pair.to, json_string(pair.transport), json(pair.host), path, json(pair.device));
}

std::string json(const Advice& advice) {
  return fmt::format(R"({{"topic": {}, "ranks": [{}], "text": {}}})", json_string(advice.topic),
                     fmt::join(advice.ranks, ", "), json_string(advice.text));
}

template <class Item>
std::string json(const std::vector<Item>& items) {
  std::string text;
  for (const Item& item : items) text += (text.empty() ? "[\n    " : ",\n    ") + json(item);
  return text.empty() ? "[]" : text + "\n  ]";
}

}  // namespace

std::string as_json(const Report& report, const std::vector<Advice>& advice) {
  return fmt::format(R"({{
  "healthy": {},
  "error": {},
  "message_bytes": {},
  "probe_ms": {},
  "ranks": {},
  "pairs": {},
  "advice": {}
}}
)",
                     report.is_healthy(), quote_or_null(report.error), report.message_bytes,
                     report.probe_ms ? fmt::format("{:.4g}", *report.probe_ms) : "null", json(report.ranks),
                     json(report.pairs), json(advice));
}

}  // namespace dictcomm::detail::doctor
