#include "runtime/collectives/reduce/tally.hpp"

#include <algorithm>

#include "runtime/collectives/reduce/kernels.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

/// A record of a merged message. If the tensors ride and this is one with contributors, its wide elements follow.
struct MergedRecord {
  Facts facts;
  double real;
  double weight;
  std::uint64_t slot;
  std::uint64_t unused;  // so that no padding goes on the wire
};

/// Notes one more rank's form of a value.
void meet(Cell& cell, const Slot& slot) {
  const Form& form = slot.form;
  if (cell.slot == nullptr || (cell.slot->form.category() == Category::null && form.category() != Category::null)) {
    cell.slot = &slot;
  } else if (form.category() != Category::null) {
    const Form& first = cell.slot->form;
    if (first.category() != form.category() || first.extent != form.extent ||
        (form.category() == Category::tensor && (first.dtype() != form.dtype() || first.shape != form.shape))) {
      cell.facts.flags |= Facts::kTypesDiffer;
    } else if (first.op() != form.op()) {
      cell.facts.flags |= Facts::kOpsDiffer;
    }
  }
  if (!form.has_elements()) return;
  cell.facts.dtypes |= 1U << form.head.dtype_code;
  cell.facts.flags |= (form.head.flags & Form::kOnDevice) != 0 ? Facts::kOnDevice : Facts::kOnHost;
  if ((form.head.flags & Form::kTensor) == 0) return;
  cell.facts.tensor_dtypes |= 1U << form.head.dtype_code;
  cell.facts.dimensions = std::max(cell.facts.dimensions, static_cast<std::uint16_t>(form.shape.size()));
}

bool is_in_conflict(const Cell& cell) { return (cell.facts.flags & (Facts::kTypesDiffer | Facts::kOpsDiffer)) != 0; }

void add_exact(Cell& cell, Op op, Int128 exact) {
  cell.facts.exact = cell.counted == 0 ? exact : combine(op, cell.facts.exact, exact);
}

const Kernels& riding_kernels(const Form& form) {
  return kernels_for(recipe_for(form.dtype(), form.op(), false, false));
}

const std::byte* take_elements(ByteReader& reader, std::size_t count, std::size_t item) {
  reader.align(kEagerAlignment);
  return reader.take(count * item).data();
}

/// Whether `ranks` integers of `bits` bits can combine to `total`. Adding two such totals cannot overflow.
bool is_reachable(Int128 total, std::uint32_t ranks, int bits) {
  const Int128 bound = Int128{ranks} << bits;
  return -bound <= total && total <= bound;
}

/// `holders` is the number that the messages before this one gave.
void check_merged(const Facts& facts, const Form& form, std::uint64_t holders) {
  if (holders + facts.holders > INT32_MAX || std::uint64_t{facts.count} + facts.skipped > facts.holders ||
      (form.category() == Category::null && facts.holders != 0) || facts.dtypes >> kDTypeCount != 0 ||
      (facts.tensor_dtypes & ~facts.dtypes) != 0 || facts.dimensions > kMaxDimensions ||
      !is_reachable(facts.exact, facts.count, 64)) {
    throw_corrupt("a merged note holds what no ranks could have given");
  }
}

template <class Total>
void check_totals(const std::byte* elements, std::size_t count, std::uint32_t ranks) {
  for (ByteReader reader({elements, count * sizeof(Total)}); reader.left() != 0;) {
    if (!is_reachable(reader.get<Total>(), ranks, 4 * sizeof(Total)))
      throw_corrupt("a merged note holds a total that no ranks could have given");
  }
}

}  // namespace

void Tally::read(KeyTable& table, std::span<const ByteView> messages, bool absent_is_zero) {
  table_ = &table;
  absent_is_zero_ = absent_is_zero;
  lanes_ = messages.size();
  visit_ = table.begin_visit();
  size_ = 0;
  order_.clear();
  cell_of(table.root());
  flags_ = 0;
  for (std::size_t lane = 0; lane < lanes_; ++lane) {
    heads_[lane] = ByteReader(messages[lane]).get<NoteHead>();
    flags_ |= heads_[lane].flags;
  }
  if ((flags_ & NoteHead::kNewKeys) != 0) return;
  for (int lane = 0; lane < std::ssize(messages); ++lane) {
    ByteReader reader(messages[lane]);
    const auto head = reader.get<NoteHead>();
    const bool is_flat = (head.flags & NoteHead::kFlat) != 0;
    ByteReader words(reader.take(is_flat ? head.records * sizeof(RecordWord) : 0));
    for (std::uint32_t i = 0; i < head.records; ++i) {
      (head.flags & NoteHead::kMerged) != 0 ? read_merged_record(reader, lane)
                                            : read_record((is_flat ? words : reader).get<RecordWord>(), reader, lane);
    }
  }
}

void Tally::check_stage(bool is_direct) const {
  if (((flags_ & NoteHead::kMerged) == 0) != is_direct) throw_corrupt("a note is from another kind of exchange");
}

inline Cell& Tally::cell_of(KeyNode& node) {
  if (node.visit == visit_) return cells_[node.cell];
  if (size_ == cells_.size()) cells_.resize(size_ + size_ / 2 + 64);
  node.visit = visit_;
  node.cell = static_cast<std::uint32_t>(size_);
  Cell& cell = cells_[size_++];
  cell.node = &node;
  cell.slot = nullptr;
  cell.children = 0;
  cell.counted = cell.weighed = 0;
  cell.facts = {};
  return cell;
}

inline void Tally::list(Cell& cell) {
  if (cell.facts.is_listed) return;
  const KeyNode& parent = *cell.node->parent;
  if (parent.visit != visit_ || (parent.cell != 0 && !cells_[parent.cell].facts.is_listed))
    throw_corrupt("a key has no parent");
  cell.facts.is_listed = 1;
  ++cells_[parent.cell].children;
  order_.push_back(cell.node->cell);
}

inline void Tally::read_record(RecordWord word, ByteReader& reader, int lane) {
  const Slot& slot = table_->slot(word.slot);
  const Form& form = slot.form;
  const auto role = static_cast<Role>(word.role);
  const auto bit = static_cast<std::uint8_t>(1U << lane);
  Cell& cell = cell_of(*slot.node);
  const double weight = word.has_weight ? reader.get<double>() : heads_[lane].weight;
  cell.weights[lane] = weight;
  cell.weighed |= bit;
  if (cell.slot != &slot && (role != Role::rule || cell.slot == nullptr)) meet(cell, slot);
  if (role == Role::rule) return;
  list(cell);
  if (form.category() == Category::null) return;
  ++cell.facts.holders;
  if (role != Role::counts) {
    cell.facts.skipped += role == Role::skipped ? 1 : 0;
    return;
  }

  const bool is_weighted = form.op() == Op::mean && weight != 1;
  if (is_weighted) cell.facts.flags |= Facts::kWeighted;
  if (form.category() == Category::number) {
    const auto bits = reader.get<std::int64_t>();
    auto real = std::bit_cast<double>(bits);
    if (is_integral(form.dtype())) {
      const Int128 exact = form.dtype() == DType::u64 ? Int128{static_cast<std::uint64_t>(bits)} : Int128{bits};
      real = form.dtype() == DType::u64 ? static_cast<double>(static_cast<std::uint64_t>(bits))
                                        : static_cast<double>(bits);
      if (form.op() < Op::any) add_exact(cell, form.op(), exact);
    }
    if (form.op() >= Op::any) add_exact(cell, form.op(), real != 0 ? 1 : 0);
    cell.reals[lane] = is_weighted ? weight * real : real;
  } else if (form.category() == Category::tensor && (heads_[lane].flags & NoteHead::kTensorsFollow) == 0) {
    cell.elements[lane] = take_elements(reader, form.extent, item_size(form.dtype()));
  }
  ++cell.facts.count;
  cell.counted |= bit;
}

void Tally::read_merged_record(ByteReader& reader, int lane) {
  const auto record = reader.get<MergedRecord>();
  const Facts& theirs = record.facts;
  const Slot& slot = table_->slot(static_cast<std::uint32_t>(record.slot));
  const auto bit = static_cast<std::uint8_t>(1U << lane);
  Cell& cell = cell_of(*slot.node);
  check_merged(theirs, slot.form, cell.facts.holders);
  cell.weights[lane] = record.weight;
  cell.weighed |= bit;
  meet(cell, slot);
  if (theirs.is_listed) list(cell);
  Facts& facts = cell.facts;
  facts.holders += theirs.holders;
  facts.skipped += theirs.skipped;
  facts.count += theirs.count;
  facts.dtypes |= theirs.dtypes;
  facts.tensor_dtypes |= theirs.tensor_dtypes;
  facts.dimensions = std::max(facts.dimensions, theirs.dimensions);
  facts.flags |= theirs.flags;
  if (theirs.count == 0) return;
  if (slot.form.category() == Category::number) {
    add_exact(cell, slot.form.op(), theirs.exact);
    cell.reals[lane] = record.real;
  } else if (slot.form.category() == Category::tensor && (heads_[lane].flags & NoteHead::kTensorsFollow) == 0) {
    cell.elements[lane] = take_elements(reader, slot.form.extent, riding_kernels(slot.form).wide_size);
    const Wide wide = recipe_for(slot.form.dtype(), slot.form.op(), false, false).wide;
    if (wide == Wide::i64) check_totals<std::int64_t>(cell.elements[lane], slot.form.extent, theirs.count);
    if (wide == Wide::i128) check_totals<Int128>(cell.elements[lane], slot.form.extent, theirs.count);
  }
  cell.counted |= bit;
}

double Tally::weight_of_all(const Cell& cell) const {
  // Ranks that did not mention a path weigh it as they do the nearest path above that they did mention.
  double weights[kMaxDirectRanks]{};
  for (std::size_t lane = 0; lane < lanes_; ++lane) {
    const KeyNode* node = cell.node;
    while (node != nullptr && (node->visit != visit_ || (cells_[node->cell].weighed >> lane & 1) == 0))
      node = node->parent;
    weights[lane] = node != nullptr ? cells_[node->cell].weights[lane] : heads_[lane].weight;
  }
  return fold_lanes(weights, (1U << lanes_) - 1, std::plus());
}

void Tally::write_merged(ByteWriter& out) const {
  const std::span cells = std::span(cells_).first(size_).subspan(1);
  std::uint32_t flags = (flags_ & ~NoteHead::kFlat) | NoteHead::kMerged;
  if (std::any_of(cells.begin(), cells.end(), is_in_conflict)) flags |= NoteHead::kTensorsFollow;
  out.put(NoteHead{static_cast<std::uint32_t>(cells.size()), flags, weight_of_all(cells_[0])});
  const bool rides = (flags & NoteHead::kTensorsFollow) == 0;
  for (const std::uint32_t position : order_) write_merged_record(cells_[position], rides, out);
  for (const Cell& cell : cells) {
    if (!cell.facts.is_listed) write_merged_record(cell, rides, out);
  }
}

void Tally::write_merged_record(const Cell& cell, bool rides, ByteWriter& out) const {
  const Form& form = cell.slot->form;
  const bool has_real = form.category() == Category::number && cell.counted != 0;
  out.put(MergedRecord{cell.facts, has_real ? real(cell) : 0, weight(cell), cell.slot->id, 0});
  if (form.category() != Category::tensor || cell.counted == 0 || !rides) return;

  const Kernels& kernels = riding_kernels(form);
  const std::size_t size = form.extent * kernels.wide_size;
  out.align(kEagerAlignment);
  const std::size_t start = out.size();
  // Room for a second operand, which is then dropped. Merging takes two messages, so folding in order is the tree.
  std::byte* const result = out.extend(2 * size);
  std::byte* next = result;
  for (std::size_t lane = 0; lane < lanes_ && size != 0; ++lane) {
    if ((cell.counted >> lane & 1) == 0) continue;
    if ((heads_[lane].flags & NoteHead::kMerged) != 0) {
      std::memcpy(next, cell.elements[lane], size);
    } else {
      kernels.widen(cell.elements[lane], next, form.extent, form.op() == Op::mean ? cell.weights[lane] : 1);
    }
    if (next != result) kernels.combine(result, next, result, form.extent);
    next = result + size;
  }
  out.truncate(start + size);
}

}  // namespace dictcomm::detail
