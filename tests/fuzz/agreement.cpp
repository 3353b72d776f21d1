// What a reduction reads from its peers: definitions of keys, and messages.
// An input is a byte of options, and then blocks: the definitions of two ranks, and the messages of up to eight.
#include <array>

#include "runtime/collectives/reduce/flat_reduce.hpp"
#include "runtime/collectives/reduce/kernels.hpp"
#include "serialization/tensor_access.hpp"
#include "tests/fuzz/targets.hpp"

namespace dictcomm::fuzz {
namespace {

using detail::Category;
using detail::Cell;
using detail::Facts;
using detail::Form;
using detail::KeyTable;
using detail::NoteHead;
using detail::Tally;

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
void use(const Tally& tally, std::span<const ByteView> messages, bool is_wide) {
  if ((tally.flags() & NoteHead::kNewKeys) != 0) return;
  for (const std::uint32_t position : tally.order()) {
    const Cell& cell = tally.cell(position);
    const Form& form = cell.slot->form;
    if ((cell.facts.flags & (Facts::kTypesDiffer | Facts::kOpsDiffer)) != 0) return;
    if (cell.facts.count == 0) continue;
    require(cell.facts.dimensions <= detail::kMaxDimensions, "a value has too many dimensions");
    require(form.tags.size() <= kMaxDepth, "a value has more tags than it may nest");
    require(cell.counted != 0, "a value has contributors but no lane");
    tally.weight(cell);
    if (!form.has_elements()) continue;
    require(cell.facts.dtypes != 0 && cell.facts.dtypes >> detail::kDTypeCount == 0, "a value has no known dtype");
    if (form.category() == Category::number) Tally::real(cell);
    if (form.category() == Category::number || (tally.flags() & NoteHead::kTensorsFollow) != 0) continue;
    for (std::size_t lane = 0; lane < messages.size(); ++lane) {
      if ((cell.counted >> lane & 1) == 0) continue;
      const std::size_t item = is_wide
                                   ? kernels_for(detail::recipe_for(form.dtype(), form.op(), false, false)).wide_size
                                   : item_size(form.dtype());
      require(cell.elements[lane] >= messages[lane].data() &&
                  cell.elements[lane] + form.extent * item <= messages[lane].data() + messages[lane].size(),
              "a tensor's elements lie outside their note");
    }
  }
}

Bytes merge(KeyTable& table, ByteView left, ByteView right, bool absent_is_zero) {
  Tally tally;
  tally.read(table, std::array{left, right}, absent_is_zero);
  ByteWriter merged;
  tally.write_merged(merged);
  return copy_of(merged.view());
}

void run(ByteView input) {
  ByteReader reader(input);
  const auto choice = reader.get<std::uint8_t>();
  const ReduceOptions options{.op = static_cast<Op>((choice & 7) % 7), .missing = static_cast<Missing>(choice / 8 % 3)};
  const bool absent_is_zero = options.missing == Missing::zero;
  const bool is_direct = choice < 128;
  KeyTable table;
  define_keys(reader, table);
  std::vector<Bytes> owned;
  do {
    owned.push_back(copy_of(reader.get_block()));
  } while (reader.left() != 0 && owned.size() < detail::kMaxDirectRanks);

  for (; !is_direct && owned.size() > 1; owned.erase(owned.begin() + 1)) {
    owned[0] = merge(table, owned[0], owned[1], absent_is_zero);
  }
  std::vector<ByteView> messages(owned.begin(), owned.end());
  if (is_direct && options.op <= Op::product) {
    detail::FlatReduce flat;
    for (int call = 0; call < 3; ++call) {  // the second reuses the first's columns, and the third may not
      Dict output;
      detail::Ledger ledger;
      flat.guess(output, ledger);
      flat.finish(messages, options, table, output, ledger);
      for (const auto& row : ledger.rows)
        require(row.node->parent == &table.root(), "a nested key is in a flat result");
      require(output.size() == ledger.rows.size(), "the ledger does not match the result");
      if (call == 1) std::reverse(messages.begin(), messages.end());
    }
  }
  Tally tally;
  tally.read(table, messages, absent_is_zero);
  tally.check_stage(is_direct);
  use(tally, messages, !is_direct);
}

/// A flat dict of two numbers, or else those with a dict that holds a list of a tensor and a null.
std::vector<Bytes> seeds_for(Op op, DType dtype, bool is_flat) {
  const auto form = [op](Category category, DType of, std::uint64_t extent) {
    return Form{detail::head_of(category, op, of), extent};
  };
  Form tensor = form(Category::tensor, dtype, 2);
  tensor.head.flags = Form::kTensor | Form::kTagged;
  tensor.shape = {1, 2};
  tensor.tags = {"tag"};
  const std::pair<std::vector<Key>, Form> keys[] = {{{"loss"}, form(Category::number, DType::f64, 1)},
                                                    {{7}, form(Category::number, DType::i64, 1)},
                                                    {{"d"}, Form{{Category::dict}}},
                                                    {{"d", "l"}, Form{{Category::list}, 2}},
                                                    {{"d", "l", 0}, tensor},
                                                    {{"d", "l", 1}, Form{}}};
  const std::uint32_t count = is_flat ? 2 : std::size(keys);
  ByteWriter definitions;
  ByteWriter message;
  message.put(NoteHead{count, is_flat ? NoteHead::kFlat : 0, 1});
  for (std::uint32_t id = 0; is_flat && id < count; ++id) message.put(detail::RecordWord{id, 0, 0});
  for (std::uint32_t id = 0; id < count; ++id) {
    const auto& [path, its] = keys[id];
    KeyTable::write_definition(path, its, definitions);
    if (!is_flat) message.put(detail::RecordWord{id, 0, 0});
    if (its.category() == Category::tensor) message.align(detail::kEagerAlignment);
    if (!its.has_elements()) continue;
    const std::size_t size = its.extent * item_size(its.dtype());
    std::memset(message.extend(size), 1, size);
  }
  KeyTable table;
  table.define(definitions.view(), kMaxDepth);
  const Bytes merged = merge(table, message.view(), message.view(), false);

  std::vector<Bytes> all;
  for (const unsigned tree : {0U, 128U}) {
    ByteWriter input;
    for (const ByteView block : {definitions.view(), ByteView(), tree != 0 ? merged : message.view(), message.view()})
      input.put_block(block);
    all.push_back(seed(tree | static_cast<unsigned>(op), input.view()));
  }
  return all;
}

std::vector<Bytes> seeds() {
  std::vector<Bytes> all;
  for (int code = 0; code <= static_cast<int>(Op::all); ++code) {
    const auto op = static_cast<Op>(code);
    for (const DType dtype : {DType::f32, DType::i64, DType::u8, op == Op::sum ? DType::c64 : DType::bf16}) {
      for (Bytes& each : seeds_for(op, dtype, dtype == DType::u8)) all.push_back(std::move(each));
    }
  }
  return all;
}

}  // namespace

const Target agreement{run, seeds};

}  // namespace dictcomm::fuzz
