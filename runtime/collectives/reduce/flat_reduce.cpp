#include "runtime/collectives/reduce/flat_reduce.hpp"

#include <algorithm>
#include <limits>

#include "runtime/collectives/reduce/kernels.hpp"
#include "serialization/dict_storage.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kRecordBytes = sizeof(RecordWord) + sizeof(std::int64_t);

/// What combines with any number to give that very number, and so stands for a rank that lacks a key.
double identity(Op op) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return op == Op::product ? 1.0 : op == Op::min ? kInfinity : op == Op::max ? -kInfinity : -0.0;
}

template <Op O>
void combine_rows(double* __restrict left, const double* __restrict right, std::size_t width) {
  for (std::size_t i = 0; i < width; ++i) left[i] = combine<O>(left[i], right[i]);
}

template <class T>
T* room_for(std::vector<T>& items, std::size_t count) {
  if (items.size() < count) items.resize(count);
  return items.data();
}

}  // namespace

bool FlatReduce::write_note(const Dict& dict, const ReduceOptions& options, KeyTable& table, ByteWriter& message) {
  const double weight = options.weight.value;
  if (!options.rules.empty() || options.op < Op::sum || options.op > Op::product || !is_usable_weight(weight))
    return false;
  const std::size_t start = message.size();
  const std::size_t size = dict.size();
  message.put(NoteHead{static_cast<std::uint32_t>(size), NoteHead::kFlat, weight});
  std::byte* const ids = message.extend(size * kRecordBytes);
  auto* const numbers = reinterpret_cast<Bits*>(ids + size * sizeof(RecordWord));
  const bool is_familiar = input_stamp_ != 0 && DictStorage::of(dict) == input_storage_ &&
                           DictStorage::known_stamp(dict) == input_stamp_ && options.op == input_op_;
  bool is_flat = (is_familiar && copy_numbers(size, numbers)) || find_ids(dict, options.op, table, numbers);
  for (std::size_t i = 0; options.non_finite != NonFinite::propagate && is_flat && i < size; ++i)
    is_flat = sources_[i].kind != Value::Kind::real || is_finite(std::bit_cast<double>(std::int64_t{numbers[i]}));
  if (!is_flat) {
    message.truncate(start);
  } else if (size != 0) {
    std::memcpy(ids, input_ids_.data(), size * sizeof(RecordWord));
  }
  return is_flat;
}

/// False if some value is of another kind than last time.
inline bool FlatReduce::copy_numbers(std::size_t count, Bits* number) const {
#pragma GCC unroll 4
  for (const Source& source : std::span(sources_.data(), count)) {
    if (source.value->kind() != source.kind) return false;
    *number++ = ValueAccess::bits(*source.value);
  }
  return true;
}

/// Copies the numbers too.
bool FlatReduce::find_ids(const Dict& dict, Op op, KeyTable& table, Bits* number) {
  input_stamp_ = 0;
  std::uint32_t* id = room_for(input_ids_, dict.size());
  Source* source = room_for(sources_, dict.size());
  const Form::Head real = head_of(Category::number, op, DType::f64);
  const Form::Head integer = head_of(Category::number, op, DType::i64);
  const KeyTable::TopLevel known(table);
  for (const auto& [key, value] : dict) {
    const Slot* slot = known.recent_slot(key);
    if (slot == nullptr) {
      for (const Dict::Entry& entry : dict) known.prefetch(entry.key);  // for the survey that follows
      return false;
    }
    if (value.kind() != Value::Kind::real || slot->form.head != real) [[unlikely]] {
      if (value.kind() != Value::Kind::integer || slot->form.head != integer) return false;
    }
    *source++ = {&value, value.kind()};
    *number++ = ValueAccess::bits(value);
    *id++ = slot->id;
  }
  input_stamp_ = DictStorage::stamp(dict);
  input_storage_ = DictStorage::of(dict);
  input_op_ = op;
  return true;
}

void FlatReduce::guess(Dict& output, Ledger& ledger) const {
  if (is_uniform_) lay_out(output, ledger);
}

void FlatReduce::forget_keys() {
  is_uniform_ = false;
  input_stamp_ = 0;
}

bool FlatReduce::finish(std::span<const ByteView> messages, const ReduceOptions& options, KeyTable& table, Dict& output,
                        Ledger& ledger) {
  if (read_lanes(messages, options.op) && reduce(options, table, output, ledger)) return true;
  output = {};
  ledger.rows = {};
  return false;
}

inline bool FlatReduce::read_lanes(std::span<const ByteView> messages, Op op) {
  size_ = messages.size();
  weighted_ = false;
  for (std::size_t lane = 0; lane < size_; ++lane) {
    const auto head = ByteReader(messages[lane]).get<NoteHead>();
    if (head.flags != NoteHead::kFlat || messages[lane].size() != sizeof head + head.records * kRecordBytes)
      return false;
    const auto* ids = reinterpret_cast<const std::uint32_t*>(messages[lane].data() + sizeof head);
    lanes_[lane] = {{ids, head.records}, reinterpret_cast<const Bits*>(ids + head.records)};
    weights_[lane] = op == Op::mean ? head.weight : 1;
    weighted_ |= weights_[lane] != 1;
  }
  return true;
}

inline bool FlatReduce::reduce(const ReduceOptions& options, KeyTable& table, Dict& output, Ledger& ledger) {
  if (!has_same_keys(options.op)) {
    if (!find_columns(options.op, table)) return false;
    output = {};
    ledger.rows = {};
  }
  if (width_ == 0) return true;
  if (output.empty()) lay_out(output, ledger);
  const bool is_plain =
      !weighted_ && !has_integers_ && (is_uniform_ || options.missing.value_or(Missing::skip) == Missing::skip);
  if (!is_plain || !add_in_one_pass(options.op)) {
    fill_rows(options.op);
    fold_rows(options.op);
    if (!is_plain) return write_each(options, output, ledger);
    for (std::size_t i = 0; options.op == Op::mean && i < width_; ++i) reals_[i] /= columns_[i].count;
    if (!all_finite(DType::f64, reals_.data(), width_)) return false;
  }
  DictNode* node = DictStorage::filled_nodes(output);

#pragma GCC unroll 8
  for (const double real : std::span(reals_.data(), width_)) new (&node++->entry.value) Value(real);
  ledger.stamp = result_stamp_;
  return true;
}

/// Leaves finite results in the first row, if it can.
inline bool FlatReduce::add_in_one_pass(Op op) {
  static const FusedSum kSum = fused_sum_for(recipe_for(DType::f64, Op::sum, false, false));
  if (!is_uniform_ || (op != Op::sum && op != Op::mean) || size_ < 2 || kSum == nullptr) return false;
  const std::byte* inputs[kMaxDirectRanks];
  for (std::size_t lane = 0; lane < size_; ++lane)
    inputs[lane] = reinterpret_cast<const std::byte*>(lanes_[lane].numbers);
  auto* const sums = reinterpret_cast<std::byte*>(room_for(reals_, width_));
  return kSum({inputs, size_}, sums, width_, op == Op::mean ? static_cast<double>(size_) : 1) == width_;
}

inline bool FlatReduce::has_same_keys(Op op) const {
  return is_uniform_ && op == op_ && std::all_of(lanes_, lanes_ + size_, [this](const Lane& lane) {
           return std::ranges::equal(lane.slots, std::span<const std::uint32_t>(slots_.data(), width_));
         });
}

bool FlatReduce::find_columns(Op op, KeyTable& table) {
  is_uniform_ = false;
  std::size_t total = 0;
  for (const Lane& lane : std::span(lanes_, size_)) total += lane.slots.size();
  std::uint32_t* route = room_for(routes_, total);
  Column* const columns = room_for(columns_, total);
  std::uint32_t* const slots = room_for(slots_, total);
  const Form::Head real = head_of(Category::number, op, DType::f64);
  const Form::Head integer = head_of(Category::number, op, DType::i64);
  const KeyNode* const root = &table.root();
  const std::uint64_t visit = table.begin_visit();
  std::uint32_t width = 0;
  bool has_integers = false;
  for (std::size_t lane = 0; lane < size_; ++lane) {
    const auto bit = static_cast<std::uint8_t>(1U << lane);
    for (const std::uint32_t id : lanes_[lane].slots) {
      const Slot& slot = table.slot(id);
      KeyNode& node = *slot.node;
      if (node.visit != visit) {
        const bool is_integer = slot.form.head == integer;
        if ((!is_integer && slot.form.head != real) || node.parent != root) return false;
        has_integers |= is_integer;
        node.visit = visit;
        slots[width] = id;
        columns[width] = {&node, bit, 1, is_integer};
        *route++ = node.cell = width++;
      } else {
        const std::uint32_t column = *route++ = node.cell;
        if (slots[column] != id) return false;
        columns[column].lanes |= bit;
        ++columns[column].count;
      }
    }
  }
  width_ = width;
  result_stamp_ = DictStorage::new_stamp();
  op_ = op;
  has_integers_ = has_integers;
  is_uniform_ = true;
  is_uniform_ = has_same_keys(op);
  return true;
}

inline void FlatReduce::fill_rows(Op op) {
  double* row = room_for(reals_, width_ * size_);
  const std::uint32_t* route = routes_.data();
  if (has_integers_) exact_.assign(width_, std::nullopt);
  for (std::size_t lane = 0; lane < size_; ++lane, row += width_) {
    const Bits* const numbers = lanes_[lane].numbers;
    const std::size_t count = lanes_[lane].slots.size();
    const double weight = weights_[lane];
    const auto weighed = [=](std::size_t i) { return weight * std::bit_cast<double>(std::int64_t{numbers[i]}); };
    if (is_uniform_) {
      for (std::size_t i = 0; i < count; ++i) row[i] = weighed(i);
    } else {
      if (count != width_) std::fill_n(row, width_, identity(op));
      for (std::size_t i = 0; i < count; ++i) row[route[i]] = weighed(i);
    }
    for (std::size_t i = 0; has_integers_ && i < count; ++i) {
      const std::uint32_t column = route[i];
      if (!columns_[column].is_integer) continue;
      const std::int64_t integer = numbers[i];
      row[column] = weight * static_cast<double>(integer);
      exact_[column] = exact_[column] ? combine(op, *exact_[column], Int128{integer}) : integer;
    }
    route += count;
  }
}

inline void FlatReduce::fold_rows(Op op) {
  const auto combine_two = op == Op::product ? combine_rows<Op::product>
                           : op == Op::min   ? combine_rows<Op::min>
                           : op == Op::max   ? combine_rows<Op::max>
                                             : combine_rows<Op::sum>;
  for (std::size_t step = 1; step < size_; step *= 2) {
    for (std::size_t left = 0; left + step < size_; left += 2 * step) {
      combine_two(reals_.data() + left * width_, reals_.data() + (left + step) * width_, width_);
    }
  }
}

/// Gives every column a plain value, and its count for a weight.
void FlatReduce::lay_out(Dict& output, Ledger& ledger) const {
  if (width_ == 0) return;
  const std::span<const Column> columns(columns_.data(), width_);
  if (!ledger.reuse_rows(result_stamp_, width_)) {
    Ledger::Row* row = ledger.make_rows(width_);
    for (const Column column : columns) *row++ = {column.node, column.count, static_cast<double>(column.count)};
  }
  if (DictStorage::reuse(output, result_stamp_)) return;
  {
    DictStorage::Filler filler(output, width_);
    for (const Column& column : columns) filler.append([&column] { return column.node->key; });
  }
  if (is_uniform_) DictStorage::make_reusable(output, result_stamp_);
}

bool FlatReduce::write_each(const ReduceOptions& options, Dict& output, Ledger& ledger) {
  const Op op = options.op;
  const Missing missing = options.missing.value_or(Missing::skip);
  const double weight_of_all = fold_lanes(weights_, (1U << size_) - 1, std::plus());
  DictNode* const nodes = DictStorage::filled_nodes(output);
  for (std::size_t i = 0; i < width_; ++i) {
    const Column& column = columns_[i];
    const bool is_complete = column.count == size_;
    if (!is_complete && missing == Missing::error) return false;
    const bool adds_zero = !is_complete && missing == Missing::zero;
    double real = adds_zero ? combine(op, reals_[i], 0.0) : reals_[i];
    if (column.is_integer) {
      const Int128 exact = adds_zero ? combine(op, *exact_[i], Int128{0}) : *exact_[i];
      if (op != Op::mean) {
        if (!fits<std::int64_t>(exact)) return false;
        nodes[i].entry.value = static_cast<std::int64_t>(exact);
        continue;
      }
      if (!weighted_ || all_weigh_one(column.lanes)) real = static_cast<double>(exact);
    }
    if (op == Op::mean) {
      real /= ledger.rows[i].weight =
          is_complete || adds_zero ? weight_of_all : fold_lanes(weights_, column.lanes, std::plus());
    }
    if (!is_finite(real)) return false;
    nodes[i].entry.value = real;
  }
  return true;
}

bool FlatReduce::all_weigh_one(unsigned lanes) const {
  for (; lanes != 0; lanes &= lanes - 1) {
    if (weights_[std::countr_zero(lanes)] != 1) return false;
  }
  return true;
}

}  // namespace dictcomm::detail
