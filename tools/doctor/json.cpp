#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "tools/doctor/print.hpp"

namespace dictcomm::detail::doctor {
namespace {

using Json = nlohmann::ordered_json;

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

/// To the four digits that a timing can bear.
double rounded(double figure) { return std::strtod(fmt::format("{:.4g}", figure).c_str(), nullptr); }

Json json(const std::optional<Measurement>& found) {
  if (!found) return nullptr;
  return {
      {"latency_us", rounded(found->latency_us)}, {"gb_per_s", rounded(found->gb_per_s)}, {"intact", found->intact}};
}

Json json(const RankFacts& rank) {
  Json gpu;
  if (!rank.gpu.empty()) gpu = {{"name", rank.gpu}, {"id", rank.gpu_id}, {"ucx_carries_cuda", rank.ucx_carries_cuda}};
  return {{"host", rank.host}, {"pid", rank.pid},     {"dictcomm", rank.version},
          {"ucx", rank.ucx},   {"cuda", rank.cuda},   {"driver", text_or_null(rank.driver)},
          {"gpu", gpu},        {"iommu", rank.iommu}, {"shm_free_bytes", rank.shm_free_bytes}};
}

Json json(const PairFacts& pair) {
  Json path;
  if (pair.verdict) {
    path = {{"direct", pair.verdict == Verdict::direct},
            {"faulty", pair.has_faulty_link()},
            {"reason", reason(*pair.verdict)},
            {"description", pair.device_path}};
  }
  return {{"from", pair.from},       {"to", pair.to},       {"route", pair.route()},      {"transport", pair.transport},
          {"host", json(pair.host)}, {"device_path", path}, {"device", json(pair.device)}};
}

Json json(const Advice& advice) { return {{"topic", advice.topic}, {"ranks", advice.ranks}, {"text", advice.text}}; }

template <class Item>
Json json(const std::vector<Item>& items) {
  Json array = Json::array();
  for (const Item& item : items) array.push_back(json(item));
  return array;
}

}  // namespace

std::string as_json(const Report& report, const std::vector<Advice>& advice) {
  Json hosts = Json::array();
  for (const std::vector<int>& ranks : report.hosts())
    hosts.push_back({{"name", report.ranks[ranks[0]].host}, {"ranks", ranks}});
  const Json document{
      {"healthy", report.is_healthy()},        {"error", text_or_null(report.error)},
      {"message_bytes", report.message_bytes}, {"probe_ms", report.probe_ms ? Json(rounded(*report.probe_ms)) : Json()},
      {"ranks", json(report.ranks)},           {"hosts", hosts},
      {"pairs", json(report.pairs)},           {"advice", json(advice)}};
  return document.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace dictcomm::detail::doctor
