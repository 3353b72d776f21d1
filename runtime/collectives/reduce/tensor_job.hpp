#pragma once
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <utility>

#include "runtime/collectives/reduce/kernels.hpp"
#include "runtime/core/schedule.hpp"

namespace dictcomm::detail {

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

  /// Among the ranks from `low` up to `high`.
  bool has_contributor(int low, int high) const {
    return std::any_of(weights + low, weights + high, [](double weight) { return weight != 0; });
  }
  /// Whether a rank's input could make the result non-finite. Input and output then have one dtype.
  bool may_be_source(int rank) const {
    return weights[rank] != 0 && !is_integral(recipe.input) && !is_logical(recipe.op);
  }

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

/// The inputs of a reduction that takes several steps.
struct SubtreeInputs {
  std::span<const int> bounds;                 ///< the first rank of each subtree, and then the end
  std::span<const std::byte* const> elements;  ///< a single rank's as given, and others' wide; null if there are none
  bool is_last;                                ///< otherwise the output is wide too
};
/// As reduce_elements, but it cannot tell the sources of a non-finite result. Each rank finds whether it is one, with
/// trace_non_finite.
void reduce_subtrees(const TensorJob& job, const SubtreeInputs& inputs, std::size_t first, std::size_t count,
                     std::byte* output, Findings& findings);
void trace_non_finite(const TensorJob& job, int rank, std::size_t first, std::size_t count, const std::byte* results,
                      Findings& findings);

/// Finishes a job whose elements arrived combined, as `wide`. Returns whether they are all finite; where they are not,
/// only `rank`, this one, can be found to be a source.
bool finish_elements(const TensorJob& job, const std::byte* wide, int rank, Findings& findings);

}  // namespace dictcomm::detail
