#include "runtime/collectives/reduce/uniform_reduce.hpp"

#include <algorithm>
#include <numeric>

#include "base/copy.hpp"
#include "serialization/dict_storage.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kLookAheadBytes = 2048;
constexpr double kOnes[kMaxDirectRanks] = {1, 1, 1, 1, 1, 1, 1, 1};

std::size_t elements_at(std::size_t word_at) { return round_up(word_at + sizeof(RecordWord), kEagerAlignment); }

}  // namespace

bool UniformReduce::write_note(const Dict& dict, const ReduceOptions& options, const Group& group, KeyTable& table,
                               ByteWriter& message) {
  if (!options.rules.empty() || options.op < Op::sum || options.op > Op::product || options.weight.value != 1 ||
      options.non_finite != NonFinite::propagate || !find_items(dict, options.op, table) ||
      bytes_ > group.settings().max_bytes || !are_separate()) {
    return false;
  }
  rides_ = bytes_ <= group.eager_bytes();
  const std::size_t start = message.size();
  message.put(NoteHead{static_cast<std::uint32_t>(items_.size()), rides_ ? 0 : NoteHead::kTensorsFollow, 1});
  for (Item& item : items_) {
    item.word_at = message.size() - start;
    if (!rides_) {
      message.put(item.id);
      continue;
    }
    const std::size_t gap = elements_at(item.word_at) - item.word_at;
    const std::uint32_t padded_word[(sizeof(RecordWord) + kEagerAlignment) / 4] = {item.id};
    std::byte* const record = message.extend(gap + item.bytes + sizeof padded_word);
    std::memcpy(record, padded_word, sizeof padded_word);
    copy_bytes(record + gap, item.data, item.bytes);
    message.truncate(message.size() - sizeof padded_word);
  }
  return true;
}

bool UniformReduce::find_items(const Dict& dict, Op op, KeyTable& table) {
  // While the dict keeps its stamp, each key is first tried with the slot that it had.
  const bool has_same_keys = stamp_ != 0 && std::exchange(stamp_, 0) == DictStorage::known_stamp(dict);
  items_.resize(dict.size());
  Item* item = items_.data();
  std::size_t total = 0;
  const KeyTable::TopLevel known(table);
  for (const auto& [key, value] : dict) {
    if (value.kind() != Value::Kind::tensor) return false;
    const TensorState& tensor = TensorAccess::state(value.as<Tensor>());
    // Floats cannot overflow, so that nothing is left to go wrong once the ranks agree.
    if (is_integral(tensor.dtype) || !tensor.writable || !tensor.strides.empty() || !tensor.device.is_host() ||
        tensor.numel == 0)
      return false;
    Form::Head head = head_of(Category::tensor, op, tensor.dtype);
    head.flags = Form::kTensor;
    const auto fits = [&](const Slot* slot) {
      return slot != nullptr && slot->form.head == head && slot->form.shape == tensor.shape;
    };
    if (!has_same_keys || !fits(item->slot)) {
      item->slot = known.recent_slot(key);
      if (!fits(item->slot)) return false;
      item->id = item->slot->id;
    }
    item->dtype = tensor.dtype;
    item->data = static_cast<std::byte*>(tensor.data);
    item->count = tensor.numel;
    item->bytes = tensor.numel * item_size(tensor.dtype);
    if (__builtin_add_overflow(total, item++->bytes, &total)) return false;
  }
  bytes_ = total;
  stamp_ = DictStorage::stamp(dict);
  return !items_.empty();
}

bool UniformReduce::are_separate() {
  const auto reaches_into = [this](std::uint32_t a, std::uint32_t b) {
    return std::greater<>()(items_[a].data + items_[a].bytes, items_[b].data);
  };
  const auto is_in_order = [&] { return std::ranges::adjacent_find(by_address_, reaches_into) == by_address_.end(); };
  if (by_address_.size() == items_.size() && is_in_order()) return true;
  by_address_.resize(items_.size());
  std::iota(by_address_.begin(), by_address_.end(), 0);
  std::ranges::sort(by_address_, {}, [this](std::uint32_t position) { return items_[position].data; });
  return is_in_order();
}

bool UniformReduce::accepts(std::span<const ByteView> messages, int rank) const {
  const ByteView mine = messages[rank];
  return std::ranges::all_of(messages, [&](ByteView message) {
    const auto matches = [&](std::size_t at, std::size_t size) {
      return std::memcmp(message.data() + at, mine.data() + at, size) == 0;
    };
    if (message.data() == mine.data()) return true;
    if (message.size() != mine.size()) return false;
    if (!rides_) return matches(0, mine.size());
    return matches(0, sizeof(NoteHead)) &&
           std::ranges::all_of(items_, [&](const Item& item) { return matches(item.word_at, sizeof(RecordWord)); });
  });
}

inline TensorJob UniformReduce::job_for(const Item& item, int ranks) const {
  const Form& form = item.slot->form;
  const Recipe recipe = recipe_for(form.dtype(), form.op(), false, true);
  return {static_cast<std::uint32_t>(&item - items_.data() + 1),
          recipe,
          &kernels_for(recipe),
          form.extent,
          kOnes,
          form.op() == Op::mean ? static_cast<double>(ranks) : 1,
          false,
          item.data,
          item.data};
}

bool UniformReduce::reduce(Group& group, std::span<const ByteView> messages, ReduceScatter& reduce_scatter,
                           Findings& findings) {
  const int ranks = group.size();
  if (!rides_) {
    jobs_.clear();
    for (const Item& item : items_) jobs_.push_back(job_for(item, ranks));
    reduce_scatter.run(group, jobs_, findings);
    return false;
  }
  const std::byte* inputs[kMaxDirectRanks];
  TensorJob job = job_for(items_[0], ranks);
  const int me = group.rank();
  for (const Item& item : items_) {
    for (int rank = 0; rank < ranks; ++rank) {
      inputs[rank] = messages[rank].data() + elements_at(item.word_at);
      // The processor's own prefetching does not get going within a short tensor.
      const std::size_t end = std::min(
          elements_at(item.word_at) + kLookAheadBytes + std::min(item.bytes, kLookAheadBytes), messages[rank].size());
      for (std::size_t at = elements_at(item.word_at) + kLookAheadBytes; rank != me && at < end; at += 64)
        __builtin_prefetch(&messages[rank][at]);
    }
    inputs[me] = item.data;
    if (item.dtype != job.recipe.input) job = job_for(item, ranks);
    job.cell = static_cast<std::uint32_t>(&item - items_.data() + 1);
    reduce_elements(job, {inputs, messages.size()}, item.count, item.data, findings);
  }
  return true;
}

void UniformReduce::record(const Findings& findings, int ranks, Ledger& ledger) const {
  Ledger::Row* row = ledger.make_rows(items_.size());
  for (const Item& item : items_) *row++ = {item.slot->node, ranks, static_cast<double>(ranks)};
  for (const auto& [cell, rank] : findings.non_finite_sources) {
    if (cell - 1 >= items_.size()) throw_corrupt("a rank's findings are about no key");
    ledger.non_finite_sources.emplace_back(items_[cell - 1].slot->node, rank);
  }
  std::ranges::sort(ledger.non_finite_sources);
}

}  // namespace dictcomm::detail
