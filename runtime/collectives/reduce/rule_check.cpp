#include "runtime/collectives/reduce/rule_check.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "serialization/describe.hpp"

namespace dictcomm::detail {
namespace {

// A program that makes up new keys at each step is checked no further.
constexpr std::size_t kMostRules = 1 << 16;

}  // namespace

bool RuleCheck::has_new(std::span<const KeyRule> rules) const {
  return judged_.size() < kMostRules && std::ranges::any_of(rules, [this](const KeyRule& rule) {
           return !judged_.contains(path_hash(rule.key.keys()));
         });
}

void RuleCheck::warn_of_strays(Call& call, std::span<const KeyRule> rules, const Outcome& outcome) {
  std::vector<std::pair<std::uint64_t, const KeyRule*>> strays;
  ByteWriter mine;
  for (const KeyRule& rule : rules) {
    const std::uint64_t hash = path_hash(rule.key.keys());
    if (!judged_.insert(hash).second || outcome.find(rule.key)) continue;
    strays.emplace_back(hash, &rule);
    mine.put(hash);
  }
  std::unordered_set<std::uint64_t> named_by_lower_ranks;
  int rank = 0;
  for (const ByteView theirs : call.group().share(mine.view())) {
    for (ByteReader reader(theirs); reader.left() != 0;) {
      const auto hash = reader.get<std::uint64_t>();
      judged_.insert(hash);
      if (rank < call.group().rank()) named_by_lower_ranks.insert(hash);
    }
    ++rank;
  }
  for (const auto& [hash, rule] : strays) {
    if (named_by_lower_ranks.contains(hash)) continue;
    call.group().warn(fmt::format("{}: the rule for {} does nothing, as no rank has that key; check its spelling",
                                  call.title(), describe(rule->key)));
  }
}

}  // namespace dictcomm::detail
