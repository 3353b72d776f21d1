#pragma once
#include <span>
#include <vector>

#include <dictcomm/options.hpp>

#include "runtime/collectives/reduce/key_table.hpp"
#include "runtime/collectives/reduce/ledger.hpp"
#include "runtime/collectives/reduce/reduce_scatter.hpp"

namespace dictcomm::detail {

/// A shortcut for gradients: a flat dict of separate, contiguous float tensors on the host, reduced in place, that all
/// ranks list alike. It writes the message that Survey would, and declines as FlatReduce does.
class UniformReduce {
 public:
  /// False, with nothing written, if it declines.
  bool write_note(const Dict& dict, const ReduceOptions& options, const Group& group, KeyTable& table,
                  ByteWriter& message);
  /// Takes each rank's own message. False, with nothing changed, unless they all differ only in their elements.
  bool accepts(std::span<const ByteView> messages, int rank) const;
  /// Reduces what the messages describe. Returns whether all ranks already have the same findings, whose cells count
  /// the keys from 1, as Tally's would.
  bool reduce(Group& group, std::span<const ByteView> messages, ReduceScatter& reduce_scatter, Findings& findings);
  void record(const Findings& findings, int ranks, Ledger& ledger) const;
  /// To be called when the key table starts afresh.
  void forget_keys() { stamp_ = 0; }

 private:
  struct Item {
    const Slot* slot;
    std::uint32_t id;
    DType dtype;
    std::byte* data;
    std::size_t count;
    std::size_t bytes;
    std::size_t word_at;  // in the message, if the elements ride
  };

  bool find_items(const Dict& dict, Op op, KeyTable& table);
  bool are_separate();
  TensorJob job_for(const Item& item, int ranks) const;

  std::vector<Item> items_;
  std::vector<std::uint32_t> by_address_;  // positions in items_, as last sorted
  std::uint64_t stamp_ = 0;
  std::size_t bytes_ = 0;
  bool rides_ = false;
  std::vector<TensorJob> jobs_;
};

}  // namespace dictcomm::detail
