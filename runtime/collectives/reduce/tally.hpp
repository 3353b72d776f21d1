#pragma once
#include <cstdint>
#include <span>
#include <vector>

#include "base/arithmetic.hpp"
#include "runtime/collectives/reduce/key_table.hpp"
#include "runtime/collectives/reduce/note.hpp"
#include "runtime/core/group.hpp"

namespace dictcomm::detail {

/// What is known of one path, whatever the order in which ranks are heard.
struct Facts {
  static constexpr std::uint8_t kTypesDiffer = 1;
  static constexpr std::uint8_t kOpsDiffer = 2;
  static constexpr std::uint8_t kWeighted = 4;  ///< a mean in which some contributor's weight is not 1
  static constexpr std::uint8_t kOnDevice = 8;  ///< on some rank
  static constexpr std::uint8_t kOnHost = 16;   ///< on some rank

  Int128 exact;                 ///< the result for single numbers, while all are integers; and for any and all
  std::uint32_t holders;        ///< ranks on which it is not null
  std::uint32_t skipped;        ///< holders that NonFinite::skip left out
  std::uint32_t count;          ///< holders that contribute
  std::uint32_t dtypes;         ///< one bit for each DType given
  std::uint32_t tensor_dtypes;  ///< those given as tensors
  std::uint16_t dimensions;     ///< the most of any tensor
  std::uint8_t flags;
  std::uint8_t is_listed;  ///< false if only a rule has named it
};

/// One path of the union. Each message has a lane; floats stay apart in theirs until they are folded along the tree.
struct Cell {
  KeyNode* node;
  const Slot* slot;        ///< the lowest rank's that is not null
  std::uint32_t children;  ///< the listed cells directly beneath
  std::uint8_t counted;    ///< the lanes that contribute, one bit each
  std::uint8_t weighed;    ///< the lanes that gave a weight
  Facts facts;
  union {
    double reals[kMaxDirectRanks];               ///< of a number, times their weights
    const std::byte* elements[kMaxDirectRanks];  ///< of a riding tensor; wide ones, from a merged message
  };
  double weights[kMaxDirectRanks];
};

/// Combines `values[i]` for each set bit i along the tree over lanes. An absent leaf passes its sibling through.
template <class Combine>
double fold_lanes(const double* values, unsigned lanes, Combine combine) {
  if (lanes == 3) return combine(values[0], values[1]);
  double partial[kMaxDirectRanks];
  std::memcpy(partial, values, sizeof partial);
  for (int width = 1; lanes >> width != 0; width *= 2) {
    for (int left = 0; lanes >> (left + width) != 0; left += 2 * width) {
      if ((lanes >> (left + width) & 1) == 0) continue;
      partial[left] = (lanes >> left & 1) != 0 ? combine(partial[left], partial[left + width]) : partial[left + width];
      lanes |= 1U << left;
    }
  }
  return partial[0];
}

/// Reads the ranks' messages into the union of their keys, in the result's order.
class Tally {
 public:
  /// Takes the messages of neighbouring blocks of ranks, lowest first, and keeps pointers into them.
  void read(KeyTable& table, std::span<const ByteView> messages, bool absent_is_zero);
  /// Before a result is built: riding elements are taken as given after a direct exchange, and otherwise as wide.
  void check_stage(bool is_direct) const;
  /// Writes one message that stands for all that were read. Its size depends on the keys, and not on the ranks.
  void write_merged(ByteWriter& out) const;

  /// NoteHead's flags, of any message.
  std::uint32_t flags() const { return flags_; }
  /// Positions of the listed cells: parents first, and siblings in the result's order.
  std::span<const std::uint32_t> order() const { return order_; }
  /// Cell 0 is the dict itself.
  const Cell& cell(std::size_t position) const { return cells_[position]; }
  std::size_t size() const { return size_; }

  /// The folded number, which must have a contributor.
  static double real(const Cell& cell) {
    const Op op = cell.slot->form.op();
    return fold_lanes(cell.reals, cell.counted, [op](double a, double b) { return combine(op, a, b); });
  }
  /// The sum of the weights: the contributors', or under Missing::zero those of all ranks.
  double weight(const Cell& cell) const {
    if (absent_is_zero_) return weight_of_all(cell);
    if ((cell.facts.flags & Facts::kWeighted) == 0) return cell.facts.count;
    return fold_lanes(cell.weights, cell.counted, std::plus());
  }

 private:
  Cell& cell_of(KeyNode& node);
  void list(Cell& cell);
  void read_record(RecordWord word, ByteReader& reader, int lane);
  void read_merged_record(ByteReader& reader, int lane);
  void write_merged_record(const Cell& cell, bool rides, ByteWriter& out) const;
  double weight_of_all(const Cell& cell) const;

  KeyTable* table_ = nullptr;
  std::uint64_t visit_ = 0;
  bool absent_is_zero_ = false;
  std::uint32_t flags_ = 0;
  std::size_t lanes_ = 0;
  NoteHead heads_[kMaxDirectRanks]{};
  std::vector<Cell> cells_;  // the first size_ are in use
  std::size_t size_ = 0;
  std::vector<std::uint32_t> order_;
};

}  // namespace dictcomm::detail
