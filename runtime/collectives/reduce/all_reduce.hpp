#pragma once
#include <memory>

#include <dictcomm/results.hpp>

#include "runtime/collectives/reduce/contributions.hpp"
#include "runtime/collectives/reduce/flatten.hpp"
#include "runtime/collectives/reduce/rule_check.hpp"
#include "runtime/collectives/reduce/tensor_reducer.hpp"
#include "runtime/core/call.hpp"

namespace dictcomm::detail {

/// all_reduce and all_reduce_in_place, for every dict: flatten, agree, move, combine, unflatten. It lasts as long as
/// the communicator, for the sake of its keys and plans, and so that a warm call allocates nothing.
class Reducer {
 public:
  Reducer(const Group& group, Devices& devices);

  /// In place, `output` is `input`.
  void run(Call& call, const Dict& input, const ReduceOptions& options, Dict& output, Contributions& contributions);

 private:
  using Request = Flattener::Request;

  Partial& agree(Call& call, const Request& request);
  Partial* exchange(Call& call, const Request& request);
  void pack(const Group& group, const Request& request, ByteWriter& message);
  void negotiate(Call& call, const Request& request);
  const std::shared_ptr<Outcome>& settle(Call& call, Partial& total);
  void reduce(Call& call, const Request& request, Dict& output, ContributionTable& table);
  std::optional<Queue> prepare_device(Call& call, const ReduceOptions& options, Partial& total,
                                      ResultBuilder::Request& result);

  Devices& devices_;
  std::shared_ptr<KeyTable> keys_ = std::make_shared<KeyTable>();
  std::size_t slots_needed_ = 0;  // by the first call after the key table last started afresh
  PlanCache plans_;
  Flattener flattener_;
  Leaves* leaves_ = nullptr;  // of the call in hand
  const Plan* own_plan_ = nullptr;
  Merger merger_{plans_};
  RuleCheck rules_;
  ResultBuilder builder_;
  TensorReducer tensors_;
  std::shared_ptr<ContributionTable> last_table_;
};

}  // namespace dictcomm::detail
