#include "transports/bootstrap/card.hpp"

#include <algorithm>

namespace dictcomm::detail {

Bytes write_card(const Card& card) {
  ByteWriter out;
  out.put(card.settings);
  out.put_text(card.host);
  out.put_text(card.process);
  out.put_text(card.network);
  out.put_count(card.addresses.size());
  for (const std::string& address : card.addresses) out.put_text(address);
  out.put_count(card.cores.affinity.size());
  for (const std::uint64_t word : card.cores.affinity) out.put(word);
  for (const CpuQuota& quota : card.cores.quotas) out.put(quota);
  return {out.view().begin(), out.view().end()};
}

Card read_card(ByteView bytes) {
  ByteReader in(bytes);
  Card card{in.get<SharedSettings>(), std::string(in.get_text()), std::string(in.get_text()),
            std::string(in.get_text())};
  // All ranks take the smallest of each, so one that read_settings() could not have given would spoil the whole job.
  const SharedSettings& settings = card.settings;
  if (settings.chunk_bytes < 64 ||
      std::min({settings.max_depth, settings.max_entries, settings.max_bytes, settings.direct_ranks,
                settings.key_table_slots, settings.heartbeat_ms}) == 0) {
    throw_corrupt("a rank has a setting below its range");
  }
  for (std::uint64_t left = in.get_count(); left != 0; --left) card.addresses.emplace_back(in.get_text());
  for (std::uint64_t left = in.get_count(); left != 0; --left) card.cores.affinity.push_back(in.get<std::uint64_t>());
  while (in.left() != 0) card.cores.quotas.push_back(in.get<CpuQuota>());
  return card;
}

}  // namespace dictcomm::detail
