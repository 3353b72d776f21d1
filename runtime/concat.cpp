#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <unordered_map>
#include <variant>

#include <dictcomm/concat.hpp>

#include "base/element.hpp"
#include "runtime/collectives/reduce/number.hpp"
#include "runtime/device/tensor_moves.hpp"
#include "serialization/describe.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm {
namespace detail {
namespace {

using Kind = Value::Kind;

struct TensorRun {
  const Tensor* source;
  std::size_t first, rows;
};

/// Fills a new tensor with the runs, end to end. Nothing else in this file moves a tensor's rows.
/// It lies on the first device that any run is on, so that a column is not pulled to the host by one plain number.
Tensor copy_rows(std::span<const TensorRun> runs, DType dtype, const Shape& shape, const ConcatOptions& options) {
  const auto on_device =
      std::ranges::find_if(runs, [](const TensorRun& run) { return !run.source->device().is_host(); });
  const Device device = on_device != runs.end() ? on_device->source->device() : Device();
  const Stream stream = options.stream;
  std::optional<Queue> queue;
  if (!device.is_host()) queue.emplace(Gpu::open(device), stream, wait_outside_call, options.allocator);
  const Memory memory = queue ? queue->result(element_count(shape).value_or(0) * item_size(dtype)) : nullptr;
  Tensor result = queue ? Tensor::view(memory.get(), dtype, shape, {}, device, memory) : Tensor::empty(dtype, shape);
  if (result.numel() == 0) return result;
  const std::size_t row_bytes = result.byte_size() / shape[0];
  std::unordered_map<const Tensor*, Tensor> ready;
  std::byte* next = data_of(result);
  for (const auto& [source, first, rows] : runs) {
    auto found = ready.find(source);
    if (found == ready.end()) {
      found = ready
                  .emplace(source,
                           source->device() == device && source->is_contiguous() ? *source : source->to(device, stream))
                  .first;
    }
    const std::byte* from = data_of(found->second) + first * row_bytes;
    queue ? queue->move(from, next, rows * row_bytes) : static_cast<void>(std::memcpy(next, from, rows * row_bytes));
    next += rows * row_bytes;
  }
  if (queue) queue->finish();
  return result;
}

/// A copy that shares no storage with the original. With no stream to come after, it waits for them all.
Value clone(Value value, std::optional<Stream> stream) {
  any_tensor(value, [stream](const Tensor& tensor) {
    if (!stream && !tensor.device().is_host()) after_all_streams(tensor.device());
    const_cast<Tensor&>(tensor) = tensor.to(tensor.device(), stream.value_or(Stream()));
    return false;
  });
  return value;
}

Value with_tags_of(const Value& model, Value value) {
  if (model.kind() != Kind::tagged) return value;
  check_stack();
  return Value::tagged(model.tag(), with_tags_of(model.untagged(), std::move(value)));
}

Kind kind_of(const Value& value) { return bare(value).kind(); }

/// For a dict, this tells only whether it is empty.
std::size_t row_count(const Value& value) {
  switch (kind_of(value)) {
    case Kind::null:
      return 0;
    case Kind::tensor:
      return value.as<Tensor>().shape().size() == 0 ? 1 : value.as<Tensor>().shape()[0];
    case Kind::list:
      return value.as<List>().size();
    case Kind::dict:
      return value.as<Dict>().size();
    default:
      return 1;
  }
}

Tensor as_tensor(const Value& value) {
  if (!is_scalar(value)) return value.as<Tensor>();
  return Tensor::view(&ValueAccess::bits(value), scalar_dtype(value.kind()), {});
}

bool is_single(const Tensor& tensor) { return tensor.numel() == 1 && !is_complex(tensor.dtype()); }

std::span<const std::int64_t> row_shape(const Tensor& tensor) {
  return std::span(tensor.shape().begin(), tensor.shape().end()).subspan(tensor.shape().size() == 0 ? 0 : 1);
}

/// Adjacent rows of one rank.
struct Run {
  std::size_t rank, first, rows;
};

/// The rows that the result is to have, in its order.
class Selection {
 public:
  explicit Selection(std::optional<std::size_t> limit) : limit_(limit.value_or(SIZE_MAX)) {}

  void add(Run run) {
    run.rows = std::min(run.rows, limit_ - rows_);
    if (run.rows == 0) return;
    rows_ += run.rows;
    if (!runs_.empty() && runs_.back().rank == run.rank && runs_.back().first + runs_.back().rows == run.first) {
      runs_.back().rows += run.rows;
    } else {
      runs_.push_back(run);
    }
  }
  const std::vector<Run>& runs() const { return runs_; }
  std::size_t rows() const { return rows_; }

 private:
  std::vector<Run> runs_;
  std::size_t limit_, rows_ = 0;
};

struct Row {
  std::variant<Int128, std::string_view> id;
  std::size_t rank, index;
};

void read_ids(const Value& ids, const Key& key, std::size_t rank, Stream stream, std::vector<Row>& rows) {
  std::size_t index = 0;
  const bool is_list = kind_of(ids) == Kind::list;
  for (const Value& tagged : is_list ? std::span<const Value>(ids.as<List>()) : std::span(&ids, 1)) {
    const Value& item = bare(tagged);
    if (item.kind() == Kind::string) {
      rows.push_back({item.as<std::string_view>(), rank, index++});
    } else if (item.kind() == Kind::integer) {
      rows.push_back({ValueAccess::bits(item), rank, index++});
    } else if (item.kind() == Kind::tensor && is_integral(item.as<Tensor>().dtype()) &&
               item.as<Tensor>().numel() == (is_list ? 1 : row_count(item))) {
      const Tensor tensor = readable(item.as<Tensor>(), stream);
      for (std::size_t at = 0; at < tensor.byte_size(); at += item_size(tensor.dtype())) {
        rows.push_back({read_scalar(tensor.dtype(), data_of(tensor) + at).exact, rank, index++});
      }
    } else {
      throw Error(Errc::invalid_argument,
                  fmt::format("concat: unique_by needs one integer or string for each row, but {} holds {} on rank {}",
                              describe(key), describe(item), rank),
                  {static_cast<int>(rank)});
    }
  }
}

/// The column that sets the length of all a rank's others.
struct Length {
  std::vector<Key> path;
  std::size_t rows = 0;
};

bool find_first_column(const Dict& dict, Length& length) {
  check_stack();
  for (const auto& [key, value] : dict) {
    length.path.push_back(key);
    if (kind_of(value) != Kind::dict) length.rows = row_count(value);
    if (kind_of(value) == Kind::dict ? find_first_column(value.as<Dict>(), length) : length.rows != 0) return true;
    length.path.pop_back();
  }
  return false;
}

class Concatenation {
 public:
  Concatenation(std::span<const Dict> parts, const ConcatOptions& options) : parts_(parts), options_(options) {
    if (options.unique_by && options.interleave) {
      throw Error(Errc::invalid_argument, "concat: unique_by and interleave each set the order of rows; pass only one");
    }
    if (options.unique_by) {
      chosen_ = unique_rows(*options.unique_by);
    } else if (options.interleave || options.limit) {
      chosen_ = rows_by_position();
    }
  }

  Dict run() {
    std::vector<const Dict*> dicts;
    for (const Dict& part : parts_) dicts.push_back(&part);
    return join_dicts(dicts);
  }

 private:
  /// Each rank's value for one key; null where it adds nothing.
  using Column = std::vector<const Value*>;

  Selection unique_rows(const Key& key) {
    if (std::ranges::none_of(parts_, [&key](const Dict& part) { return part.contains(key); }) &&
        !std::ranges::all_of(parts_, &Dict::empty)) {
      throw Error(Errc::invalid_argument,
                  fmt::format("concat: unique_by is {}, but no rank has that key", describe(key)));
    }
    std::vector<Row> rows;
    for (std::size_t rank = 0; rank < parts_.size(); ++rank) {
      const Value* ids = parts_[rank].find(key);
      lengths_.push_back({{key}, ids != nullptr ? row_count(*ids) : 0});
      if (lengths_.back().rows != 0) read_ids(*ids, key, rank, options_.stream, rows);
    }
    std::stable_sort(rows.begin(), rows.end(), [](const Row& a, const Row& b) { return a.id < b.id; });
    Selection selection(options_.limit);
    const Row* first_of_id = nullptr;
    for (const Row& row : rows) {
      if (first_of_id == nullptr || first_of_id->id != row.id) first_of_id = &row;
      if (row.rank == first_of_id->rank) selection.add({row.rank, row.index, 1});
    }
    return selection;
  }

  Selection rows_by_position() {
    Selection selection(options_.limit);
    std::vector<std::size_t> unfinished;
    for (std::size_t rank = 0; rank < parts_.size(); ++rank) {
      if (!find_first_column(parts_[rank], lengths_.emplace_back())) continue;
      options_.interleave ? unfinished.push_back(rank) : selection.add({rank, 0, lengths_[rank].rows});
    }
    for (std::size_t row = 0; !unfinished.empty(); ++row) {
      for (const std::size_t rank : unfinished) selection.add({rank, row, 1});
      std::erase_if(unfinished, [&](std::size_t rank) { return lengths_[rank].rows == row + 1; });
    }
    return selection;
  }

  Dict join_dicts(const std::vector<const Dict*>& dicts) {
    check_stack();
    Dict result;
    for (const Dict* holder : dicts) {
      if (holder == nullptr) continue;
      for (const Dict::Entry& entry : *holder) {
        if (result.contains(entry.key)) continue;
        Column column;
        for (const Dict* dict : dicts) column.push_back(dict != nullptr ? dict->find(entry.key) : nullptr);
        path_.push_back(entry.key);
        result[entry.key] = join(std::move(column));
        path_.pop_back();
      }
    }
    return result;
  }

  Value join(Column column) {
    const Value* first_empty = nullptr;
    for (const Value*& value : column) {
      if (value == nullptr || row_count(*value) != 0) continue;
      if (first_empty == nullptr && kind_of(*value) != Kind::null) first_empty = value;
      value = nullptr;
    }
    const auto first_where = [&](auto&& test) -> std::optional<std::size_t> {
      const auto found = std::ranges::find_if(column, [&](const Value* value) { return value && test(*value); });
      return found != column.end() ? std::optional(found - column.begin()) : std::nullopt;
    };
    const auto first_of = [&](Kind kind) { return first_where([=](const Value& v) { return kind_of(v) == kind; }); };
    const auto first = first_where([](const Value& /*any*/) { return true; });
    if (!first) return first_empty != nullptr ? clone(*first_empty, options_.stream) : Value();

    if (const auto dict = first_of(Kind::dict)) {
      if (const auto other = first_where([](const Value& v) { return kind_of(v) != Kind::dict; })) {
        mismatch(column, *dict, *other, "a dict joins only other dicts");
      }
      std::vector<const Dict*> dicts;
      for (const Value* value : column) dicts.push_back(value != nullptr ? &value->as<Dict>() : nullptr);
      return with_tags_of(*column[*dict], join_dicts(dicts));
    }

    const auto tensor = first_of(Kind::tensor);
    const auto other = first_where([](const Value& v) { return kind_of(v) != Kind::tensor && !is_scalar(v); });
    if (tensor && other) mismatch(column, *tensor, *other, "a tensor joins only tensors and numbers");
    const Selection every = chosen_ ? Selection({}) : every_row(column);
    if (chosen_) check_lengths(column);
    const Selection& rows = chosen_ ? *chosen_ : every;
    if (!other) return with_tags_of(*column[tensor.value_or(*first)], join_tensors(column, rows));
    const auto list = first_of(Kind::list);
    return list ? with_tags_of(*column[*list], join_lists(column, rows)) : join_lists(column, rows);
  }

  static Selection every_row(const Column& column) {
    Selection selection({});
    for (std::size_t rank = 0; rank < column.size(); ++rank) {
      if (column[rank] != nullptr) selection.add({rank, 0, row_count(*column[rank])});
    }
    return selection;
  }

  void check_lengths(const Column& column) const {
    for (std::size_t rank = 0; rank < column.size(); ++rank) {
      const std::size_t rows = column[rank] != nullptr ? row_count(*column[rank]) : 0;
      if (rows == lengths_[rank].rows) continue;
      throw Error(
          Errc::invalid_argument,
          fmt::format("concat: on rank {}, {} has {} rows but {} has {}; unique_by, interleave and limit need "
                      "columns of one length, so concatenate other values separately",
                      rank, describe(Path(path_)), rows, describe(Path(lengths_[rank].path)), lengths_[rank].rows),
          {static_cast<int>(rank)});
    }
  }

  Value join_lists(const Column& column, const Selection& selection) const {
    List list;
    list.reserve(selection.rows());
    for (const auto& [rank, first, rows] : selection.runs()) {
      const Value& value = *column[rank];
      for (std::size_t row = first; row < first + rows; ++row) {
        list.push_back(clone(kind_of(value) == Kind::list ? value.as<List>()[row] : value, options_.stream));
      }
    }
    return list;
  }

  // The first larger tensor sets the column's dtype and the shape of its rows. Where all are single numbers, they
  // promote, and the one with the most dimensions sets the shape.
  Value join_tensors(const Column& column, const Selection& selection) const {
    std::vector<std::optional<Tensor>> tensors(column.size());
    std::size_t model = column.size();
    std::uint32_t dtypes = 0;
    for (std::size_t rank = 0; rank < column.size(); ++rank) {
      if (column[rank] == nullptr) continue;
      const Tensor& tensor = tensors[rank].emplace(as_tensor(*column[rank]));
      const bool is_first = model == column.size();
      if (!is_first && !is_single(*tensors[model])) continue;
      dtypes |= 1U << static_cast<int>(tensor.dtype());
      if (is_first || !is_single(tensor) || tensor.shape().size() > tensors[model]->shape().size()) model = rank;
    }
    const bool all_single = is_single(*tensors[model]);
    const DType dtype = all_single ? promote(dtypes) : tensors[model]->dtype();
    const Shape row = row_shape(*tensors[model]);

    for (std::size_t rank = 0; rank < column.size(); ++rank) {
      if (!tensors[rank]) continue;
      Tensor& tensor = *tensors[rank];
      // A shard that happens to have one row is held to the rule of the longer ones.
      const bool is_loose = tensor.shape().size() == 0 || all_single;
      const bool adapts = is_single(tensor) && is_loose && element_count(row) == 1U && !is_complex(dtype) &&
                          (is_integral(tensor.dtype()) || !is_integral(dtype));
      if (!adapts && (tensor.dtype() != dtype || Shape(row_shape(tensor)) != row)) {
        mismatch(column, model, rank, "tensors must agree in dtype and in every dimension but the first");
      }
      if (tensor.dtype() != dtype) tensor = convert(tensor, dtype, rank);
    }

    std::vector<TensorRun> runs;
    runs.reserve(selection.runs().size());
    for (const auto& [rank, first, rows] : selection.runs()) runs.push_back({&*tensors[rank], first, rows});
    std::vector<std::int64_t> shape{checked_int64(selection.rows())};
    shape.insert(shape.end(), row.begin(), row.end());
    return copy_rows(runs, dtype, shape, options_);
  }

  Tensor convert(const Tensor& single, DType dtype, std::size_t rank) const {
    const Scalar number = read_scalar(single.dtype(), readable(single, options_.stream).raw_data());
    Tensor converted = Tensor::empty(dtype, {});
    write_total({is_integral(single.dtype()), number}, dtype, converted.raw_data());
    if (!fits(dtype, number.exact) ||
        std::isfinite(number.real) != std::isfinite(read_scalar(dtype, converted.raw_data()).real)) {
      throw Error(Errc::overflow,
                  fmt::format("concat: {} is {} on rank {}, which does not fit the column's dtype, {}",
                              describe(Path(path_)), number.real, rank, name(dtype)),
                  {static_cast<int>(rank)});
    }
    return converted;
  }

  [[noreturn]] void mismatch(const Column& column, std::size_t a, std::size_t b, std::string_view rule) const {
    if (a > b) std::swap(a, b);
    throw Error(Errc::schema_mismatch,
                fmt::format("concat: {} is {} on rank {} but {} on rank {}; {}", describe(Path(path_)),
                            describe(*column[a]), a, describe(*column[b]), b, rule),
                {static_cast<int>(b)});
  }

  std::span<const Dict> parts_;
  const ConcatOptions& options_;
  std::optional<Selection> chosen_;  // set where the options choose the same rows for all columns
  std::vector<Length> lengths_;      // of each rank, if so
  std::vector<Key> path_;
};

}  // namespace
}  // namespace detail

Dict concat(std::span<const Dict> parts, const ConcatOptions& options) {
  return detail::Concatenation(parts, options).run();
}

Dict merge(std::span<const Dict> parts) {
  Dict result;
  for (const Dict& part : parts) {
    for (const auto& [key, value] : part) {
      if (!result.contains(key)) result[key] = detail::clone(value, std::nullopt);
    }
  }
  return result;
}

}  // namespace dictcomm
