// all_reduce as one plain serial loop over all ranks' inputs. It assumes that their types and shapes agree.
#pragma once
#include <vector>

#include <dictcomm/dictcomm.hpp>

namespace dictcomm::test {

struct RankInput {
  Dict dict;
  ReduceOptions options;
};

/// A dict, so that one rank can work it out for all. It holds
///   "errors": the codes that the call may throw; if there are any, the rest means nothing
///   "values": the result
///   "leaves": for each reduced value, its "path", "count", "weight" and "non_finite_ranks"
Dict reference_reduce(const std::vector<RankInput>& inputs, bool in_place);

}  // namespace dictcomm::test
