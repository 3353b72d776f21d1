#include "tools/doctor/examine.hpp"

#include <fmt/format.h>

#include "tools/doctor/machine.hpp"
#include "tools/doctor/measure.hpp"

namespace dictcomm::detail::doctor {
namespace {

constexpr std::array kTexts{&RankFacts::host,   &RankFacts::version, &RankFacts::ucx,    &RankFacts::cuda,
                            &RankFacts::driver, &RankFacts::gpu,     &RankFacts::gpu_id, &RankFacts::iommu};

/// A GPU that cannot be opened becomes the report's error, on all ranks.
void examine_ranks(Group& group, Devices& devices, Report& report) {
  RankFacts mine;
  std::string trouble;
  try {
    mine = inspect_machine(devices.gpu(), group.world().ucx_options());
  } catch (const Error& error) {
    trouble = fmt::format("rank {} cannot use its GPU: {}", group.rank(), error.what());
    mine = inspect_machine(nullptr, {});
  }
  ByteWriter card;
  for (const auto text : kTexts) card.put_text(mine.*text);
  card.put(mine.pid);
  card.put(mine.ucx_carries_cuda);
  card.put(mine.shm_free_bytes);
  card.put_text(trouble);
  group.start(group.world().settings.timeout);
  for (const ByteView theirs : group.share(card.view())) {
    ByteReader reader(theirs);
    RankFacts& facts = report.ranks.emplace_back();
    for (const auto text : kTexts) facts.*text = reader.get_text();
    facts.host_number = group.hosts().of(static_cast<int>(report.ranks.size()) - 1);
    facts.pid = reader.get<int>();
    facts.ucx_carries_cuda = reader.get_enum(true);
    facts.shm_free_bytes = reader.get<std::uint64_t>();
    if (report.error.empty()) report.error = reader.get_text();
  }
}

/// Fills in a field that only the sender of each pair knows.
void share_paths(Group& group, const std::vector<std::string>& mine, Report& report, std::string PairFacts::*field) {
  ByteWriter row;
  for (const std::string& path : mine) row.put_text(path);
  std::vector<std::string_view> table;
  for (const ByteView theirs : group.share(row.view())) {
    for (ByteReader reader(theirs); reader.left() != 0;) table.push_back(reader.get_text());
  }
  for (PairFacts& pair : report.pairs) pair.*field = table.at(pair.from * group.size() + pair.to);
}

void examine_host_paths(Group& group, Report& report) {
  const int size = group.size();
  report.message_bytes = message_bytes(size);
  const auto table = measure_pairs(group, nullptr);
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      if (from != to) report.pairs.push_back({.from = from, .to = to, .host = table[from * size + to]});
    }
  }
  share_paths(group, group.stats().paths, report, &PairFacts::transport);
}

void examine_device_paths(Group& group, Devices& devices, Report& report) {
  group.start(group.world().settings.timeout);
  const DeviceLink& link = *devices.link();
  report.probe_ms = std::chrono::duration<double, std::milli>(link.probe_time()).count();
  const auto note_verdicts = [&] {
    share_paths(group, devices.paths(), report, &PairFacts::device_path);
    for (PairFacts& pair : report.pairs) pair.verdict = link.verdict(pair.from, pair.to);
  };
  note_verdicts();
  const auto table = measure_pairs(group, &devices);
  for (PairFacts& pair : report.pairs) pair.device = table[pair.from * group.size() + pair.to];
  note_verdicts();  // a link may have gone bad since its probe
}

}  // namespace

void examine(Group& group, Devices& devices, Report& report) {
  examine_ranks(group, devices, report);
  if (group.size() == 1) return;
  examine_host_paths(group, report);
  const bool any_gpu = std::ranges::any_of(report.ranks, [](const RankFacts& facts) { return !facts.gpu.empty(); });
  if (any_gpu && report.error.empty()) examine_device_paths(group, devices, report);
}

}  // namespace dictcomm::detail::doctor
