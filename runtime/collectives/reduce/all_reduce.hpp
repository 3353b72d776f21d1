#pragma once
#include <memory>
#include <vector>

#include <dictcomm/results.hpp>

#include "runtime/collectives/reduce/flat_reduce.hpp"
#include "runtime/collectives/reduce/reduce_scatter.hpp"
#include "runtime/collectives/reduce/result_builder.hpp"
#include "runtime/collectives/reduce/rule_check.hpp"
#include "runtime/collectives/reduce/survey.hpp"
#include "runtime/collectives/reduce/tally.hpp"
#include "runtime/collectives/reduce/uniform_reduce.hpp"
#include "runtime/core/call.hpp"

namespace dictcomm::detail {

/// all_reduce and all_reduce_in_place: agree, check, build the result, reduce its tensors, and vote on what was found.
/// It lasts as long as the communicator, for the key table's sake and so that a warm call allocates little.
class Reducer {
 public:
  explicit Reducer(Devices& devices) : devices_(devices), survey_(devices) {}

  /// In place, `output` is `input`.
  void run(Call& call, const Dict& input, const ReduceOptions& options, Dict& output, Contributions& contributions);

 private:
  struct Needs {
    bool any_on_device = false;   // on some rank
    std::uint64_t new_bytes = 0;  // of the tensors that some rank must allocate
  };

  void reduce(Call& call, const Survey::Request& mine, Dict& output, Ledger& ledger);
  void reduce_with_other_ties(Call& call, Survey::Request mine, Dict& output, Ledger& ledger);
  bool types_differ() const;
  bool attempt(Call& call, const Survey::Request& mine, Dict& output, Ledger& ledger);
  bool finish_uniform(Group& group, std::span<const ByteView> messages, Ledger& ledger);
  void finish_generally(Call& call, std::span<const ByteView> messages, const Survey::Request& mine, Dict& output,
                        Ledger& ledger);
  void write_survey(const Survey::Request& request, ByteWriter& message);

  void negotiate(Call& call, const Survey::Request& request);
  Needs check(Call& call, const ReduceOptions& options) const;
  std::optional<Queue> prepare_device(Call& call, std::span<const ByteView> messages, const ReduceOptions& options,
                                      ResultBuilder::Request& request);
  void keep_notes(std::span<const ByteView> messages, bool absent_is_zero);
  [[noreturn]] void reject_mismatch(Call& call, const Cell& cell) const;
  bool reduce_tensors(Group& group, Queue* queue, Findings& findings);
  void find_weights(Group& group);
  const Held* held_at(const Cell& cell) const;

  Devices& devices_;
  std::shared_ptr<KeyTable> table_ = std::make_shared<KeyTable>();
  std::size_t slots_needed_ = 0;  // by the first call after the table last started afresh
  FlatReduce flat_;
  UniformReduce uniform_;
  LedgerPool ledgers_;
  Survey survey_;
  Tally tally_;
  RuleCheck rules_;
  ResultBuilder builder_;
  ReduceScatter reduce_scatter_;
  std::vector<double> weights_;
  std::array<ByteWriter, kMaxDirectRanks> kept_notes_;
};

}  // namespace dictcomm::detail
