#pragma once
#include <memory>
#include <vector>

#include <dictcomm/results.hpp>

#include "runtime/collectives/reduce/outcome.hpp"

namespace dictcomm::detail {

/// What a Contributions knows.
struct ContributionTable {
  /// Gives `contributions` a table to be filled: `last` again, if its result is gone.
  static ContributionTable& attach(Contributions& contributions, std::shared_ptr<ContributionTable>& last) {
    if (last.use_count() != 1) last = std::make_shared<ContributionTable>();
    contributions.table_ = last;  // which also orders what follows after another thread's letting go
    return *last;
  }

  std::shared_ptr<const Outcome> outcome;
  double weight = 0;            ///< the denominator of every mean, unless there are `weights`
  std::vector<double> weights;  ///< for each field
  Findings findings;
};

}  // namespace dictcomm::detail
