#pragma once
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <utility>

#include "runtime/collectives/reduce/kernels.hpp"

namespace dictcomm::detail {

/// Where the tree over ranks divides those from `low` up to `high`: after the largest power of two below their number.
inline unsigned tree_split(unsigned low, unsigned high) { return low + std::bit_floor(high - low - 1); }

/// Of the elements in a message.
inline constexpr std::size_t kElementAlignment = 16;

/// One tensor to reduce, or several small ones that lie end to end. All but `input` and `output` is the same on every
/// rank.
struct TensorJob {
  std::uint32_t field = 0;
  std::uint32_t fields = 1;
  const std::size_t* starts = nullptr;  ///< if there are several fields, as in Plan
  Recipe recipe{};
  const Kernels* kernels = nullptr;
  std::size_t count = 0;
  /// One for each rank: 0 if it does not contribute, and otherwise 1 unless this is a mean.
  const double* weights = nullptr;
  double denominator = 1;
  bool add_zero = false;             ///< for the ranks that Missing::zero stands in for
  const std::byte* input = nullptr;  ///< null if this rank does not contribute; may be `output`
  std::byte* output = nullptr;

  std::uint32_t field_at(std::size_t element) const {
    if (fields == 1) return field;
    return field +
           static_cast<std::uint32_t>(std::upper_bound(starts, starts + fields, *starts + element) - starts - 1);
  }
};

/// What reducing has brought to light, by field.
struct Findings {
  std::set<std::uint32_t> overflows;
  std::set<std::pair<std::uint32_t, int>> non_finite_sources;  ///< with the rank

  void clear() {
    if (!overflows.empty() || !non_finite_sources.empty()) *this = {};
  }
};

/// Reduces `count` of the job's elements along the tree over ranks. `inputs`, which has each contributing rank's, and
/// `output` point to the element numbered `first`.
void reduce_elements(const TensorJob& job, std::span<const std::byte* const> inputs, std::size_t first,
                     std::size_t count, std::byte* output, Findings& findings);

/// Finishes a job whose elements arrived combined, as `wide`. Returns whether they are all finite; where they are not,
/// only `rank`, this one, can be found to be a source.
bool finish_elements(const TensorJob& job, const std::byte* wide, int rank, Findings& findings);

}  // namespace dictcomm::detail
