#pragma once
#include <span>
#include <vector>

#include <dictcomm/options.hpp>

#include "runtime/collectives/reduce/key_table.hpp"
#include "runtime/collectives/reduce/ledger.hpp"
#include "runtime/collectives/reduce/tally.hpp"

namespace dictcomm::detail {

/// A shortcut for the commonest reduction: a flat dict of plain numbers under known keys, which may differ between
/// ranks. Its messages say what Survey's would, and it builds the result that ResultBuilder would, several times
/// faster. At anything unusual, a fault included, it declines and leaves the call to them; each rank may do so alone.
class FlatReduce {
 public:
  /// False, with nothing written, if it declines.
  bool write_note(const Dict& dict, const ReduceOptions& options, KeyTable& table, ByteWriter& message);
  /// Lays out the result while the messages travel, on the guess that it has the keys of the last one.
  void guess(Dict& output, Ledger& ledger) const;
  /// Takes each rank's own message. False, with `output` and `ledger` left empty, if it declines.
  bool finish(std::span<const ByteView> messages, const ReduceOptions& options, KeyTable& table, Dict& output,
              Ledger& ledger);
  /// To be called when the key table starts afresh.
  void forget_keys();

 private:
  using Bits __attribute__((aligned(4))) = std::int64_t;

  struct Source {
    const Value* value;
    Value::Kind kind;
  };
  /// One rank's message.
  struct Lane {
    std::span<const std::uint32_t> slots;
    const Bits* numbers;
  };
  /// One key of the result.
  struct Column {
    const KeyNode* node;
    std::uint8_t lanes;  // one bit for each rank that has it
    std::uint8_t count;
    bool is_integer;
  };

  bool copy_numbers(std::size_t count, Bits* number) const;
  bool find_ids(const Dict& dict, Op op, KeyTable& table, Bits* number);
  bool read_lanes(std::span<const ByteView> messages, Op op);
  bool has_same_keys(Op op) const;
  bool find_columns(Op op, KeyTable& table);
  bool reduce(const ReduceOptions& options, KeyTable& table, Dict& output, Ledger& ledger);
  void fill_rows(Op op);
  void fold_rows(Op op);
  void lay_out(Dict& output, Ledger& ledger) const;
  bool add_in_one_pass(Op op);
  bool write_each(const ReduceOptions& options, Dict& output, Ledger& ledger);
  bool all_weigh_one(unsigned lanes) const;

  // This rank's last dict. Its keys need no look-up while it keeps its stamp.
  const DictStorage* input_storage_ = nullptr;
  std::uint64_t input_stamp_ = 0;
  Op input_op_ = Op::sum;
  std::vector<std::uint32_t> input_ids_;
  std::vector<Source> sources_;

  std::size_t size_ = 0;
  Lane lanes_[kMaxDirectRanks]{};
  double weights_[kMaxDirectRanks]{};
  bool weighted_ = false;

  // These hold from call to call, for as long as all ranks send the ids in `slots_`.
  std::vector<Column> columns_;  // in the result's order
  std::vector<std::uint32_t> slots_;
  std::size_t width_ = 0;  // of both
  std::uint64_t result_stamp_ = 0;
  Op op_ = Op::sum;
  bool is_uniform_ = false;  // all ranks hold all columns, in their order
  bool has_integers_ = false;

  std::vector<std::uint32_t> routes_;  // otherwise, the column of each rank's each number
  std::vector<double> reals_;          // a row of all columns for each rank
  std::vector<std::optional<Int128>> exact_;
};

}  // namespace dictcomm::detail
