#pragma once
#include <span>

#include "runtime/collectives/reduce/number.hpp"
#include "runtime/collectives/reduce/outcome.hpp"

namespace dictcomm::detail {

/// Whether a single number's result is worked out in integers.
inline bool is_exact(const Outcome::Row& row) {
  return row.form().op() >= Op::any || ((row.given.dtypes & ~kIntegerDTypes) == 0 && row.counts.weighted == 0);
}

/// Turns the columns of all ranks' total into results, and writes each to its target. Returns whether all are finite.
/// Of those that are not, only `rank`, this one, can be found to be a source.
bool finish_numbers(const Outcome& outcome, Partial& total, std::span<const Target> targets, const Leaves& leaves,
                    int rank, Findings& findings);

}  // namespace dictcomm::detail
