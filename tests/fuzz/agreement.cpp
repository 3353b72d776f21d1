// What a reduction reads from its peers: definitions of keys, and messages.
// An input is a byte of options, and then blocks: the definitions of two ranks, and the messages of up to eight.
#include <array>

#include "runtime/collectives/reduce/finish_numbers.hpp"
#include "runtime/collectives/reduce/merge.hpp"
#include "serialization/tensor_access.hpp"
#include "tests/fuzz/targets.hpp"

namespace dictcomm::fuzz {
namespace {

using detail::Category;
using detail::Form;
using detail::KeyTable;
using detail::Merger;
using detail::Outcome;
using detail::Partial;
using detail::Plan;
using detail::PlanCache;

constexpr std::size_t kMostEntries = 64;
constexpr std::uint64_t kMaxDepth = 8;

void define_keys(ByteReader& reader, KeyTable& table) {
  const Bytes left = copy_of(reader.get_block());
  const Bytes right = copy_of(reader.get_block());
  ByteWriter merged;
  KeyTable::merge_definitions(left, right, merged);
  table.define(copy_of(merged.view()), kMaxDepth);
  const std::size_t size = table.size();
  for (const Bytes& side : {left, right}) table.define(side, kMaxDepth);
  require(table.size() == size, "merging lost a definition");
}

/// Reads what the building of a result would, and checks what it takes on trust.
void use(Partial& total, const Outcome& outcome, std::span<const Partial> parts) {
  const Plan& plan = *total.plan;
  if (outcome.mismatch) return;
  std::vector<double> results(plan.fields.size());
  std::vector<detail::Target> targets(plan.fields.size());
  for (const std::uint32_t field : outcome.order) {
    const Outcome::Row& row = outcome.rows[field];
    require(row.given.dimensions <= detail::kMaxDimensions, "a value has too many dimensions");
    require(row.form().tags.size() <= kMaxDepth, "a value has more tags than it may nest");
    if (row.counts.contributors == 0 || !row.form().has_elements()) continue;
    require(row.given.dtypes != 0 && row.given.dtypes >> detail::kDTypeCount == 0, "a value has no known dtype");
    require((row.form().category() == Category::number) == (field < plan.numbers), "a value is in the wrong column");
    targets[field] = {&results[field], DType::f64, static_cast<std::uint8_t>(is_exact(row) ? 0 : sizeof(double))};
  }
  detail::Findings findings;
  finish_numbers(outcome, total, targets, {}, 0, findings);
  if (!total.is_eager()) return;
  for (const detail::TensorJob& job : outcome.jobs) {
    const std::size_t item = plan.is_wide ? job.kernels->wide_size : item_size(job.recipe.input);
    if (plan.is_wide && job.recipe.op == Op::mean && detail::is_integral(job.recipe.input))
      continue;  // are never eager
    for (const Partial& part : parts) copy_of({part.elements + plan.fields[job.field].offset, job.count * item});
  }
}

Bytes merge(PlanCache& plans, ByteView left, ByteView right, bool absent_is_zero) {
  ByteWriter merged;
  Merger(plans).merge(left, right, absent_is_zero, merged);
  return copy_of(merged.view());
}

void run(ByteView input) {
  ByteReader reader(input);
  const auto choice = reader.get<std::uint8_t>();
  const auto missing = static_cast<Missing>(choice / 8 % 3);
  const bool is_direct = choice < 128;
  const auto table = std::make_shared<KeyTable>();
  define_keys(reader, *table);
  std::vector<Bytes> owned;
  do {
    owned.push_back(copy_of(reader.get_block()));
  } while (reader.left() != 0 && owned.size() < detail::kMaxDirectRanks);

  PlanCache plans(*table, !is_direct, kMostEntries);
  for (; !is_direct && owned.size() > 2; owned.erase(owned.begin() + 1))
    owned[0] = merge(plans, owned[0], owned[1], missing == Missing::zero);
  std::vector<ByteView> messages(owned.begin(), owned.end());
  Merger merger(plans);
  for (int call = 0; call < 3; ++call) {  // the second meets the first's plan and outcome, and the third may not
    Partial* total = merger.run(messages, missing == Missing::zero);
    if (total == nullptr) return;
    const Outcome::Terms terms{(choice & 1) != 0, missing, total->ranks, (total->flags & Partial::kWeighted) != 0,
                               total->packed_bytes()};
    use(*total, *Outcome::of(*total, terms, table), is_direct ? merger.parts() : std::span(total, 1));
    if (!total->plan->has_conflict) plans.adopt(*total->plan);
    if (call == 1) std::ranges::reverse(messages);
  }
}

/// Three ranks, with two numbers and a dict that holds a list of a tensor and a null. The last may have only numbers.
Bytes seed_for(Op op, DType dtype, bool is_direct, bool is_ragged) {
  const auto form = [op](Category category, DType of, std::uint64_t extent) {
    return Form{detail::head_of(category, op, of), extent};
  };
  Form tensor = form(Category::tensor, dtype, 2);
  tensor.head.flags = Form::kTensor | Form::kTagged;
  tensor.shape = {1, 2};
  tensor.tags = {"tag"};
  const std::pair<std::vector<Key>, Form> keys[] = {
      {{"loss"}, form(Category::number, op < Op::bit_and ? DType::f64 : DType::i64, 1)},
      {{7}, form(Category::number, DType::i64, 1)},
      {{"d"}, Form{{Category::dict}}},
      {{"d", "l"}, Form{{Category::list}, 2}},
      {{"d", "l", 0}, tensor},
      {{"d", "l", 1}, Form{}}};
  ByteWriter definitions;
  for (const auto& [path, its] : keys) KeyTable::write_definition(path, its, definitions);
  KeyTable table;
  table.define(definitions.view(), kMaxDepth);
  PlanCache plans(table, !is_direct, kMostEntries);

  ByteWriter input;
  input.put_block(definitions.view());
  input.put_block({});
  const Value any;
  const std::int64_t elements[] = {1, 1};
  for (const std::size_t count : {std::size(keys), std::size(keys), is_ragged ? 2 : std::size(keys)}) {
    detail::Leaves leaves;
    leaves.weights = is_ragged ? std::vector{1.0, 2.0} : std::vector{1.0};
    for (std::uint32_t id = 0; id < count; ++id) {
      const detail::Slot* slot = leaves.slots.emplace_back(&table.slot(id));
      leaves.all.push_back({&any, &slot->form, {1}, is_ragged && id == 0, static_cast<std::uint8_t>(op), false, false});
      if (slot->form.is_tensor()) leaves.all.back().elements = elements;
    }
    ByteWriter message;
    Partial::pack(plans.choose(leaves, SIZE_MAX), leaves, 0, false, message);
    input.put_block(message.view());
  }
  return seed(is_direct ? 0 : 128, input.view());
}

std::vector<Bytes> seeds() {
  std::vector<Bytes> all;
  for (int code = 0; code <= static_cast<int>(Op::bit_xor); ++code) {
    const auto op = static_cast<Op>(code);
    for (const DType dtype : {DType::f32, DType::i64, DType::u8, op == Op::sum ? DType::c64 : DType::bf16}) {
      if (op >= Op::bit_and && !detail::is_integral(dtype)) continue;
      for (const bool is_direct : {true, false}) all.push_back(seed_for(op, dtype, is_direct, dtype == DType::f32));
    }
  }
  return all;
}

}  // namespace

const Target agreement{run, seeds};

}  // namespace dictcomm::fuzz
