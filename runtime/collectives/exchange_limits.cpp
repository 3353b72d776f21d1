// Each rank of an exchange needs room, within its own max_bytes and max_entries, for what it gives and receives.
#include <fmt/format.h>

#include <algorithm>

#include "base/rank_list.hpp"
#include "runtime/collectives/exchange.hpp"

namespace dictcomm::detail {
namespace {

struct Measure {
  const char* unit;
  std::uint64_t Offer::*limit;
  std::uint64_t (*of)(const PartSizes& sizes);
};
constexpr Measure kMeasures[] = {
    {"bytes", &Offer::max_bytes, [](const PartSizes& sizes) { return sizes.bytes(); }},
    {"entries", &Offer::max_entries, [](const PartSizes& sizes) { return sizes.entries; }}};

}  // namespace

/// All that the offers can tell, which leaves out what a rank receives of personal parts.
void Exchange::check_offers(const Job& job) const {
  if (job.content == Content::chunk) return;
  const World& world = job.group.world();
  const bool is_in_turns = job.call.identity().kind == CallKind::gather_each;
  PartSizes total;
  std::uint64_t least_bytes = UINT64_MAX;
  std::uint64_t least_entries = UINT64_MAX;
  for (const Offer& offer : offers_) {
    total.add(offer.total);
    least_bytes = std::min(least_bytes, offer.max_bytes);
    least_entries = std::min(least_entries, offer.max_entries);
  }
  if (total.bytes() <= least_bytes && total.entries <= least_entries) return;

  for (const auto& [unit, limit, amount] : kMeasures) {
    std::uint64_t largest = 0;
    for (const Offer& offer : offers_) largest = std::max(largest, amount(offer.total));
    const std::uint64_t held = is_in_turns ? largest : amount(total);
    for (int holder = 0; holder < world.size; ++holder) {
      const std::uint64_t room = offers_[holder].*limit;
      const bool holds_all = job.pattern.receives(holder) && !job.pattern.is_personal();
      if (const std::uint64_t given = amount(offers_[holder].total); !holds_all && given > room) {
        job.call.reject(
            Errc::limit_exceeded,
            fmt::format("rank {2} gives {0} {1}, and its max_{1} is {3}", given, unit, world.outer(holder), room),
            {world.outer(holder)});
      }
      if (!holds_all || held <= room) continue;
      std::vector<int> ranks;
      for (int rank = 0; rank < world.size; ++rank) {
        if (const std::uint64_t given = amount(offers_[rank].total); given == largest || given > room)
          ranks.push_back(world.outer(rank));
      }
      job.call.reject(
          Errc::limit_exceeded,
          fmt::format("{5} {0} {1}, most of all {2}, and max_{1} is {3} on rank {4}", held, unit, rank_list(ranks),
                      room, world.outer(holder), is_in_turns ? "a rank gives" : "the ranks give"),
          ranks);
    }
  }
}

/// Only a receiver knows the sizes of its personal parts, so the ranks vote if those could be too large for any.
void Exchange::check_room(const Job& job, const PartSizes& total) {
  const SharedSettings& least = job.group.settings();
  if (!job.pattern.is_personal() || (total.bytes() <= least.max_bytes && total.entries <= least.max_entries)) return;
  PartSizes mine;
  for (IncomingPart& part : incoming_) {
    part.keep_frame();
    mine.add(part.sizes);
  }
  job.call.vote([&] {
    for (const auto& [unit, limit, amount] : kMeasures) {
      if (const std::uint64_t room = offers_[job.group.rank()].*limit; amount(mine) > room)
        throw Error(Errc::limit_exceeded,
                    fmt::format("the parts for it hold {0} {1}, and its max_{1} is {2}", amount(mine), unit, room));
    }
  });
}

}  // namespace dictcomm::detail
