#include "tests/simulator/layout.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/support/elements.hpp"

namespace dictcomm::sim {
namespace {

using test::Random;

Op any_op(Random& random) {
  return random.one_of({Op::sum, Op::sum, Op::sum, Op::mean, Op::mean, Op::mean, Op::min, Op::max, Op::product});
}

bool is_alike(const Tensor& a, const Tensor& b) { return a.dtype() == b.dtype() && a.shape() == b.shape(); }

}  // namespace

Layout::Traits Layout::any_traits(Random& random) {
  Traits traits{random.one_in(3), random.one_in(2), random.one_in(2), random.one_in(3), random.one_in(3)};
  traits.has_nans = !traits.in_place && random.one_in(6);
  traits.largest_tensor = random.one_of({0, 1, 8, 8, 60, 60, 300});
  return traits;
}

Layout::Layout(Random& random, const Traits& traits) : traits_(traits) {
  options_.op = any_op(random);
  if (traits.is_ragged) options_.missing = random.one_of({Missing::skip, Missing::skip, Missing::zero, Missing::error});
  if (traits.has_nans) options_.non_finite = random.one_of({NonFinite::propagate, NonFinite::skip, NonFinite::error});
  // Layouts draw on few names, so that one path has different types in different calls.
  const int first = random.below(4);
  for (int i = first, end = first + 1 + random.below(6); i < end; ++i) {
    std::vector<Key> path{i == 3 ? Key(i) : Key("loss/" + std::to_string(i))};
    root_.children.push_back(make_node(random, path, options_.op));
  }
}

std::string Layout::name() const {
  return std::string(traits_.is_nested ? "nested" : "flat") + (traits_.is_ragged ? " ragged" : "") +
         (traits_.is_weighted ? " weighted" : "") + (options_.rules.empty() ? "" : " ruled") +
         (traits_.largest_tensor != 0 ? " with tensors" : "");
}

Layout::Node Layout::make_node(Random& random, std::vector<Key>& path, Op op) {
  Node node{path.back()};
  if (traits_.has_rules && random.one_in(3)) options_.rules.push_back({.key = Path(path), .op = op = any_op(random)});
  if (traits_.is_nested && path.size() < 3 && random.one_in(3)) {
    node.kind = random.one_in(3) ? Node::Kind::list : Node::Kind::dict;
    for (int i = 0, count = 1 + random.below(3); i < count; ++i) {
      path.push_back(node.kind == Node::Kind::list ? Key(i) : Key(std::string(1 + 20 * i, 'k')));
      node.children.push_back(make_node(random, path, op));
      path.pop_back();
    }
  } else if (traits_.largest_tensor != 0 && !random.one_in(3)) {
    node.kind = Node::Kind::tensor;
    node.is_tagged = random.one_in(3);
    node.dtype = random.one_of({DType::f32, DType::f32, DType::f32, DType::f64, DType::bf16, DType::i32});
    if (node.dtype == DType::i32 && traits_.in_place && op == Op::mean) node.dtype = DType::f16;
    if (!random.one_in(4)) node.shape = {1 + random.below(traits_.largest_tensor)};
  } else if (random.one_in(4)) {
    node.kind = Node::Kind::integer;
  }
  return node;
}

test::RankInput Layout::fill(Random& random) const {
  test::RankInput input{fill(random, root_).as<Dict>(), options_};
  // In place, a value that no rank contributes to is left as it was, which the serial loop does not model.
  if (traits_.is_weighted) input.options.weight = random.one_of({traits_.in_place ? 2 : 0.0, 1.0, 0.1, 3.0, 17.0});
  return input;
}

/// Of many sizes and with all their bits in use, so that any other order of additions shows.
double Layout::real(Random& random) const {
  if (traits_.has_nans && random.one_in(10 + 3 * traits_.largest_tensor))
    return random.one_of({test::kNan, test::kInf});
  return std::ldexp(static_cast<double>(static_cast<std::int64_t>(random.bits())), random.below(10) - 68);
}

Value Layout::fill(Random& random, const Node& node) const {
  if (node.kind == Node::Kind::real) return real(random);
  if (node.kind == Node::Kind::integer) return random.below(7) - 3;
  if (node.kind == Node::Kind::list) {
    List list;
    for (const Node& child : node.children) list.push_back(fill(random, child));
    return list;
  }
  if (node.kind == Node::Kind::dict) {
    Dict dict;
    for (const Node& child : node.children) {
      const bool may_lack = traits_.is_ragged && (&node == &root_ || !dict.empty());
      if (!may_lack || !random.one_in(options_.missing == Missing::error ? 40 : 4))
        dict[child.key] = fill(random, child);
    }
    return dict;
  }
  const Tensor tensor = Tensor::empty(node.dtype, node.shape);
  for (std::size_t i = 0; i < tensor.numel(); ++i)
    test::set_component(tensor, i, node.dtype == DType::i32 ? random.below(7) - 3 : real(random));
  return node.is_tagged ? Value::tagged("torch.Tensor", tensor) : Value(tensor);
}

void refill(Dict& kept, const Dict& fresh) {
  if (!std::ranges::equal(kept, fresh, {}, &Dict::Entry::key, &Dict::Entry::key)) {
    kept = fresh;
    return;
  }
  for (const auto& [key, value] : fresh) {
    Value& old = kept.at(key);
    const Value::Kind kind = old.kind() == value.kind() ? value.kind() : Value::Kind::null;
    if (kind == Value::Kind::dict) {
      refill(old.as<Dict>(), value.as<Dict>());
    } else if (kind == Value::Kind::tensor && is_alike(old.as<Tensor>(), value.as<Tensor>())) {
      std::memcpy(old.as<Tensor>().raw_data(), value.as<Tensor>().raw_data(), value.as<Tensor>().byte_size());
    } else {
      old = value;
    }
  }
}

}  // namespace dictcomm::sim
