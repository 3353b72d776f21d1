#include "tests/runtime/reference.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "tests/support/elements.hpp"

namespace dictcomm::test {
namespace {

using Kind = Value::Kind;
__extension__ using Wide = __int128;

// One rank's value for one key. A scalar is held as a tensor of no dimensions.
struct Share {
  std::optional<Tensor> tensor;  // none where the rank does not contribute
  double weight = 1;
};

struct Leaf {
  Op op = Op::sum;
  std::vector<Share> shares;
  bool add_zero = false;
  double denominator = 0;
};

template <class At, class Combine>
auto over_tree(std::size_t low, std::size_t high, const At& at, const Combine& combine) -> decltype(at(low)) {
  if (high - low == 1) return at(low);
  std::size_t half = 1;
  while (2 * half < high - low) half *= 2;
  const auto left = over_tree(low, low + half, at, combine), right = over_tree(low + half, high, at, combine);
  if (left && right) return combine(*left, *right);
  return left ? left : right;
}

template <class T>
T combine(Op op, T a, T b) {
  if (op == Op::sum || op == Op::mean) return a + b;
  if (op == Op::product) return a * b;
  if (op == Op::any) return a != 0 || b != 0;
  if (op == Op::all) return a != 0 && b != 0;
  if (std::isnan(a) || std::isnan(b)) return static_cast<T>(kNan);
  const bool a_is_less = a < b || (a == b && std::signbit(a));
  return a_is_less == (op == Op::min) ? a : b;
}

// Component `index` of the result, accumulated in T.
template <class T>
Exact accumulate(const Leaf& leaf, std::size_t index) {
  const auto at = [&](std::size_t rank) -> std::optional<T> {
    const Share& share = leaf.shares[rank];
    if (!share.tensor) return std::nullopt;
    const auto x = static_cast<T>(component(*share.tensor, index));
    return leaf.op == Op::mean ? static_cast<T>(share.weight) * x : x;
  };
  const auto both = [&](T a, T b) { return combine(leaf.op, a, b); };
  T result = over_tree(0, leaf.shares.size(), at, both).value_or(0);
  if (leaf.add_zero) result = both(result, 0);
  if (leaf.op == Op::any || leaf.op == Op::all) return result != 0;
  return leaf.op == Op::mean ? result / static_cast<T>(leaf.denominator) : result;
}

template <class T>
Exact complex_product(const Leaf& leaf, std::size_t index) {
  using Pair = std::pair<T, T>;
  const auto at = [&](std::size_t rank) -> std::optional<Pair> {
    const std::optional<Tensor>& tensor = leaf.shares[rank].tensor;
    if (!tensor) return std::nullopt;
    return Pair(component(*tensor, index / 2 * 2), component(*tensor, index / 2 * 2 + 1));
  };
  const auto times = [](Pair a, Pair b) {
    return Pair(a.first * b.first - a.second * b.second, a.first * b.second + a.second * b.first);
  };
  Pair result = over_tree(0, leaf.shares.size(), at, times).value_or(Pair());
  if (leaf.add_zero) result = times(result, {0, 0});
  return index % 2 == 0 ? result.first : result.second;
}

Exact bitwise_result(const Leaf& leaf, std::size_t index) {
  Wide bits = leaf.op == Op::bit_and && !leaf.add_zero ? -1 : 0;
  for (const Share& share : leaf.shares) {
    if (!share.tensor) continue;
    const auto x = static_cast<Wide>(component(*share.tensor, index));
    bits = leaf.op == Op::bit_and ? bits & x : leaf.op == Op::bit_or ? bits | x : bits ^ x;
  }
  return static_cast<Exact>(bits);
}

Exact integer_result(const Leaf& leaf, std::size_t index) {
  Wide sum = 0;
  bool unweighted = true;
  for (const Share& share : leaf.shares) {
    if (!share.tensor) continue;
    sum += static_cast<Wide>(component(*share.tensor, index));
    unweighted = unweighted && share.weight == 1;
  }
  if (leaf.op >= Op::bit_and) return bitwise_result(leaf, index);
  if (leaf.op == Op::sum) return static_cast<Exact>(sum);
  if (leaf.op == Op::mean)
    return unweighted ? static_cast<double>(sum) / leaf.denominator : accumulate<double>(leaf, index);
  // A product is exact in this type as long as it fits 64 bits, and only a zero brings it back from beyond.
  return accumulate<Exact>(leaf, index);
}

Exact result_component(const Leaf& leaf, DType dtype, bool single, std::size_t index) {
  const Format& format = format_of(dtype);
  if (!format.floating()) return integer_result(leaf, index);
  const bool wide = single || format.bytes == 8;
  if (format.family == Family::complex && leaf.op == Op::product) {
    return wide ? complex_product<double>(leaf, index) : complex_product<float>(leaf, index);
  }
  return wide ? accumulate<double>(leaf, index) : accumulate<float>(leaf, index);
}

// The narrowest type of the highest family that holds them all.
DType promote(const std::vector<DType>& dtypes) {
  Family family = Family::boolean;
  for (const DType dtype : dtypes) family = std::max(family, format_of(dtype).family);
  int bytes = 1;
  for (const DType dtype : dtypes) {
    const Format& format = format_of(dtype);
    if (format.family == family) bytes = std::max(bytes, format.bytes);
    if (family == Family::signed_integer && format.family == Family::unsigned_integer) {
      bytes = std::max(bytes, std::min(2 * format.bytes, 8));
    }
  }
  const auto widest = [&](DType dtype) { return format_of(dtype).family == family && format_of(dtype).bytes == bytes; };
  const auto first = std::find_if(dtypes.begin(), dtypes.end(), widest);
  if (first != dtypes.end()) {
    if (std::none_of(first, dtypes.end(), [&](DType other) { return widest(other) && other != *first; })) return *first;
    return bytes == 1 ? DType::f16 : DType::f32;
  }
  return bytes == 2 ? DType::i16 : bytes == 4 ? DType::i32 : DType::i64;
}

DType result_dtype(Op op, DType input) {
  if (op == Op::any || op == Op::all) return DType::boolean;
  if (format_of(input).floating() || op == Op::min || op == Op::max || op >= Op::bit_and) return input;
  return op == Op::mean ? DType::f64 : DType::i64;
}

Tensor as_tensor(const Value& value) {
  if (value.kind() == Kind::boolean) return Tensor::from({value.as<bool>()}, {});
  if (value.kind() == Kind::integer) return Tensor::from({value.as<std::int64_t>()}, {});
  return value.kind() == Kind::real ? Tensor::from({value.as<double>()}, {}) : value.as<Tensor>();
}

Value as_scalar(const Tensor& tensor) {
  if (tensor.dtype() == DType::boolean) return component(tensor, 0) != 0;
  if (tensor.dtype() == DType::i64) return tensor.data<std::int64_t>()[0];
  return tensor.data<double>()[0];
}

bool is_finite(const Tensor& tensor) {
  for (std::size_t i = 0; i < component_count(tensor); ++i) {
    if (!std::isfinite(component(tensor, i))) return false;
  }
  return true;
}

class Reference {
 public:
  Reference(const std::vector<RankInput>& inputs, bool in_place) : inputs_(inputs), in_place_(in_place) {}

  Dict run() {
    List dicts;
    for (const RankInput& input : inputs_) dicts.emplace_back(input.dict);
    const Value values = reduce(dicts);
    return {{"errors", errors_}, {"values", values}, {"leaves", leaves_}};
  }

 private:
  // `held` has a value for each rank, which is null where it has none.
  Value reduce(List held) {
    std::optional<std::string> tag;
    const Value* first = nullptr;
    for (Value& value : held) {
      const Value tagged = value;
      value = tagged.untagged();
      if (value.kind() == Kind::list && value.as<List>().empty()) value = nullptr;
      if (first != nullptr || value.is_null()) continue;
      first = &value;
      if (tagged.kind() == Kind::tagged) tag = tagged.tag();
    }
    const Kind kind = first != nullptr ? first->kind() : Kind::null;
    const Value result = kind == Kind::dict   ? reduce_dicts(held)
                         : kind == Kind::list ? reduce_lists(held, first->as<List>().size())
                                              : reduce_leaf(held);
    return tag && !result.is_null() ? Value::tagged(*tag, result) : result;
  }

  template <class Select>
  Value reduce_child(const Key& key, const List& held, const Select& select) {
    List children;
    for (const Value& value : held) children.push_back(value.is_null() ? Value() : select(value));
    path_.push_back(key);
    Value result = reduce(children);
    path_.pop_back();
    return result;
  }

  Value reduce_dicts(const List& held) {
    Dict result;
    for (const Value& holder : held) {
      if (holder.is_null()) continue;
      for (const Dict::Entry& entry : holder.as<Dict>()) {
        if (result.contains(entry.key)) continue;
        result[entry.key] = reduce_child(entry.key, held, [&](const Value& value) {
          return value.as<Dict>().contains(entry.key) ? value.at(entry.key) : Value();
        });
      }
    }
    return result;
  }

  Value reduce_lists(const List& held, std::size_t length) {
    List result;
    for (std::size_t i = 0; i < length; ++i) {
      result.push_back(reduce_child(i, held, [&](const Value& value) { return value.as<List>()[i]; }));
    }
    return result;
  }

  std::pair<Op, double> rule_of(std::size_t rank) const {
    const ReduceOptions& options = inputs_[rank].options;
    std::pair found{options.op, options.weight.value};
    for (std::size_t length = 1; length <= path_.size(); ++length) {
      for (const KeyRule& rule : options.rules) {
        if (rule.key != Path(std::span(path_).first(length))) continue;
        if (rule.op) found.first = *rule.op;
        if (rule.weight) found.second = rule.weight->value;
      }
    }
    return found;
  }

  Leaf collect(const List& held) {
    const ReduceOptions& policy = inputs_[0].options;
    Leaf leaf{.op = rule_of(0).first, .shares = {}};
    for (std::size_t rank = 0; rank < held.size(); ++rank) {
      Share& share = leaf.shares.emplace_back();
      if (leaf.op == Op::mean) share.weight = rule_of(rank).second;
      if (share.weight == 0 && !held[rank].is_null()) continue;
      if (!held[rank].is_null()) share.tensor = as_tensor(held[rank]);
      if (share.tensor && policy.non_finite != NonFinite::propagate && !is_finite(*share.tensor)) {
        if (policy.non_finite == NonFinite::error) fail(Errc::non_finite);
        share.tensor.reset();
      }
      if (share.tensor) continue;
      if (policy.missing == Missing::error) fail(Errc::missing_key);
      leaf.add_zero = policy.missing == Missing::zero;
    }
    const auto weight_at = [&](std::size_t rank) {
      return leaf.shares[rank].tensor || policy.missing == Missing::zero ? leaf.shares[rank].weight : 0;
    };
    leaf.denominator =
        over_tree(
            0, held.size(), [&](std::size_t rank) { return std::optional(weight_at(rank)); }, std::plus())
            .value_or(0);
    return leaf;
  }

  Value reduce_leaf(const List& held) {
    const Leaf leaf = collect(held);
    std::size_t count = 0;
    std::vector<DType> dtypes;
    std::optional<Shape> shape;  // none if all gave scalars
    for (std::size_t rank = 0; rank < held.size(); ++rank) {
      // A holder that does not contribute still has a say in the type, which thus never depends on the data.
      if (held[rank].is_null()) continue;
      const Tensor tensor = as_tensor(held[rank]);
      count += leaf.shares[rank].tensor ? 1 : 0;
      dtypes.push_back(tensor.dtype());
      if (held[rank].kind() == Kind::tensor && (!shape || shape->size() < tensor.shape().size()))
        shape = tensor.shape();
    }
    if (count == 0) {
      record(leaf, 0, {});
      return {};
    }

    const DType input = promote(dtypes);
    const Tensor result =
        Tensor::empty(in_place_ && shape ? input : result_dtype(leaf.op, input), shape.value_or(Shape()));
    const bool single = result.numel() == 1 && format_of(input).family != Family::complex;
    std::vector<std::size_t> not_finite;
    for (std::size_t i = 0; i < component_count(result); ++i) {
      const Exact value = result_component(leaf, input, single, i);
      if (!std::isfinite(value)) not_finite.push_back(i);
      const bool integer = !format_of(result.dtype()).floating();
      const bool storable = !integer || (value >= -0x1p63L && value < 0x1p64L);
      set_component(result, i, storable ? value : 0);
      if (integer && (component(result, i) != value || (result.dtype() == DType::boolean && value > 1)))
        fail(Errc::overflow);
    }
    record(leaf, count, not_finite);
    return shape ? Value(result) : as_scalar(result);
  }

  void record(const Leaf& leaf, std::size_t count, const std::vector<std::size_t>& not_finite) {
    List path, sources;
    for (const Key& key : path_) path.push_back(key.is_integer() ? Value(key.integer()) : Value(key.text()));
    for (std::size_t rank = 0; rank < leaf.shares.size(); ++rank) {
      const std::optional<Tensor>& tensor = leaf.shares[rank].tensor;
      const auto spoils = [&](std::size_t i) { return tensor && !std::isfinite(component(*tensor, i)); };
      if (std::any_of(not_finite.begin(), not_finite.end(), spoils)) sources.emplace_back(rank);
    }
    const double weight = leaf.op == Op::mean && count > 0 ? leaf.denominator : static_cast<double>(count);
    leaves_.emplace_back(Dict{{"path", path}, {"count", count}, {"weight", weight}, {"non_finite_ranks", sources}});
  }

  void fail(Errc code) { errors_.emplace_back(name(code)); }

  const std::vector<RankInput>& inputs_;
  bool in_place_;
  std::vector<Key> path_;
  List errors_, leaves_;
};

}  // namespace

Dict reference_reduce(const std::vector<RankInput>& inputs, bool in_place) { return Reference(inputs, in_place).run(); }

}  // namespace dictcomm::test
