#pragma once
// A reduction's payload in the opening exchange: a NoteHead, then one record for each value, parents first.
#include <cstddef>
#include <cstdint>

namespace dictcomm::detail {

inline constexpr std::size_t kEagerAlignment = 16;

/// Beyond these, the products and the sum of the weights could leave a double's range.
constexpr bool is_usable_weight(double weight) { return weight >= 1e-100 && weight <= 1e100; }

struct NoteHead {
  static constexpr std::uint32_t kNewKeys = 1;        ///< some key has no id yet, so there are no records
  static constexpr std::uint32_t kTensorsFollow = 2;  ///< the tensors' elements are too many to ride in the records
  static constexpr std::uint32_t kMerged = 4;         ///< the records are Tally's, and stand for several ranks
  static constexpr std::uint32_t kFlat = 8;           ///< only numbers: all the words come first, then all the numbers
  static constexpr std::uint32_t kTies = 16;          ///< a tensor has several keys
  static constexpr std::uint32_t kNewRules = 32;      ///< see RuleCheck

  std::uint32_t records;
  std::uint32_t flags;
  double weight;  ///< of a key that no rule covers
};

/// What one rank's value does for the result.
enum class Role : std::uint8_t {
  counts,
  weightless,  ///< in a mean, with weight 0
  skipped,     ///< not finite, under NonFinite::skip
  rule         ///< no value, only the weight of the keys beneath a path, for Missing::zero
};

/// One rank's record is this word; a weight, if it is not the head's; and, if the value counts, a number's 8 bytes
/// (a double, or an integer) or a riding tensor's elements.
struct RecordWord {
  std::uint32_t slot : 29;
  std::uint32_t role : 2;
  std::uint32_t has_weight : 1;
};

}  // namespace dictcomm::detail
