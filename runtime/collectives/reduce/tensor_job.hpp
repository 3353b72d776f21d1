#pragma once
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

/// One tensor to reduce. All but `input` and `output` is the same on every rank.
struct TensorJob {
  std::uint32_t cell;
  Recipe recipe;
  const Kernels* kernels;
  std::size_t count;
  const double* weights;  ///< one for each rank: 0 if it does not contribute, and otherwise 1 unless this is a mean
  double denominator;
  bool add_zero;           ///< for the ranks that Missing::zero stands in for
  const std::byte* input;  ///< null if this rank does not contribute; may be `output`
  std::byte* output;
};

/// What reducing has brought to light, by cell.
struct Findings {
  std::set<std::uint32_t> overflows;
  std::set<std::pair<std::uint32_t, int>> non_finite_sources;  ///< with the rank
};

/// Reduces `count` elements along the tree over ranks. `inputs` has each contributing rank's.
void reduce_elements(const TensorJob& job, std::span<const std::byte* const> inputs, std::size_t count,
                     std::byte* output, Findings& findings);

/// Finishes a job whose elements arrived combined, as `wide`. Returns whether they are all finite; where they are not,
/// only `rank`, this one, can be found to be a source.
bool finish_elements(const TensorJob& job, const std::byte* wide, int rank, Findings& findings);

}  // namespace dictcomm::detail
