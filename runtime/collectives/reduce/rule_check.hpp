#pragma once
#include <cstdint>
#include <span>
#include <unordered_set>

#include "runtime/collectives/reduce/outcome.hpp"
#include "runtime/core/call.hpp"

namespace dictcomm::detail {

/// Finds mistyped rules. Each is judged once, in the first call that has it, so that keys may come and go afterwards.
class RuleCheck {
 public:
  bool has_new(std::span<const KeyRule> rules) const;
  /// All ranks call this if any has a new rule. For each whose key no rank holds, the lowest rank that gave it warns.
  void warn_of_strays(Call& call, std::span<const KeyRule> rules, const Outcome& outcome);

 private:
  std::unordered_set<std::uint64_t> judged_;  // the hashes of their paths
};

}  // namespace dictcomm::detail
