#include "runtime/collectives/reduce/flatten.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "runtime/collectives/reduce/kernels.hpp"
#include "serialization/describe.hpp"
#include "serialization/dict_storage.hpp"
#include "serialization/frame.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

using Kind = Value::Kind;

// Beyond these, the products and the sum of the weights could leave a double's range.
constexpr double kSmallestWeight = 1e-100;
constexpr double kLargestWeight = 1e100;
// Beyond these, a weight times an ordinary value would leave f32's range.
constexpr double kSmallestF32Weight = 1e-12;
constexpr double kLargestF32Weight = 1e12;

bool is_known(Op op) { return op >= Op::sum && op <= kLastOp; }

[[noreturn]] void refuse_choice(Op op, double weight, const Path* rule) {
  const std::string where = rule != nullptr ? " for " + describe(*rule) : "";
  throw Error(Errc::invalid_argument,
              is_known(op)
                  ? fmt::format("the weight{} is {}; it must be finite and not negative: 0, or from 1e-100 to 1e100",
                                where, weight)
                  : fmt::format("the operation{} is no Op", where));
}

inline void check_choice(Op op, double weight, const Path* rule) {
  if (!is_known(op) || !(weight == 0 || (weight >= kSmallestWeight && weight <= kLargestWeight)))
    refuse_choice(op, weight, rule);
}

inline bool is_single_number(const TensorState& tensor) { return tensor.numel == 1 && !is_complex(tensor.dtype); }

inline std::uint8_t flags_of(const TensorState& tensor) {
  return Form::kTensor | (tensor.device.is_host() ? 0 : Form::kOnDevice);
}

/// Of a value without tags. Strings and bytes, which have no form, get a head that no other has.
inline Form::Head head_for(const Value& value, Op op, bool is_tagged) {
  Form::Head head;
  if (value.kind() == Kind::tensor) {
    const TensorState& tensor = TensorAccess::state(value.as<Tensor>());
    head = head_of(is_single_number(tensor) ? Category::number : Category::tensor, op, tensor.dtype);
    head.flags = flags_of(tensor);
  } else if (is_scalar(value)) {
    head = head_of(Category::number, op, scalar_dtype(value.kind()));
  } else if (value.kind() == Kind::dict) {
    head.category = Category::dict;
  } else if (value.kind() == Kind::list) {
    head.category = value.as<List>().empty() ? Category::null : Category::list;
  } else if (!value.is_null()) {
    head.category = Category::tied;
  }
  head.flags |= is_tagged ? Form::kTagged : 0;
  return head;
}

/// What lies beneath the value's tags, if it has this form, whatever the operation; otherwise null.
__attribute__((always_inline)) inline const Value* match(const Form& form, const Value& value) {
  const Value* inner = &value;
  for (const std::string& tag : form.tags) {
    if (inner->kind() != Kind::tagged || !ValueAccess::has_tag(*inner, tag)) return nullptr;
    inner = &ValueAccess::untagged(*inner);
  }
  if (inner->kind() == Kind::tensor) {
    const TensorState& tensor = TensorAccess::state(inner->as<Tensor>());
    const bool is_alike = (form.head.flags & ~Form::kTagged) == flags_of(tensor) && tensor.dtype == form.dtype() &&
                          tensor.shape == form.shape && form.category() != Category::tied;
    return is_alike ? inner : nullptr;
  }
  if (head_for(*inner, form.op(), inner != &value) != form.head) return nullptr;
  return inner->kind() != Kind::list || inner->as<List>().size() == form.extent ? inner : nullptr;
}

/// Whether `wanted` is the value under `key` or lies in it, and then `keys` ends with the way there.
bool find_path(const Key& key, const Value& value, const Value* wanted, std::vector<Key>& keys) {
  keys.push_back(key);
  if (&value == wanted) return true;
  const Value& inner = bare(value);
  const auto has_it = [&](const Dict::Entry& entry) { return find_path(entry.key, entry.value, wanted, keys); };
  if (inner.kind() == Kind::dict && std::ranges::any_of(inner.as<Dict>(), has_it)) return true;
  for (std::size_t i = 0; inner.kind() == Kind::list && i < inner.as<List>().size(); ++i) {
    if (find_path(i, inner.as<List>()[i], wanted, keys)) return true;
  }
  keys.pop_back();
  return false;
}

inline std::uint64_t version_of(const Value& container) {
  return container.kind() == Kind::dict ? DictStorage::version(container.as<Dict>())
                                        : reinterpret_cast<std::uintptr_t>(container.as<List>().data());
}

}  // namespace

std::vector<Key> Flattener::Step::keys() const {
  if (parent == nullptr) return {};
  std::vector<Key> keys = parent->keys();
  keys.push_back(*key);
  return keys;
}

bool Flattener::Step::is_at(std::span<const Key> path) const {
  if (parent == nullptr || path.empty()) return parent == nullptr && path.empty();
  return *key == path.back() && parent->is_at(path.first(path.size() - 1));
}

Leaves& Flattener::run(const Request& request, KeyTable& table) {
  request_ = &request;
  table_ = &table;
  clear();
  if (!tied_to_.empty()) tied_to_.clear();
  Recent& recent = find_recent();
  leaves_ = &recent.leaves;
  read_options();
  if (is_alike(recent) && refresh(recent) && (!request.in_place || are_separate(recent))) return *leaves_;

  recent.is_complete = recent.is_separate = false;
  walk();
  if (request.in_place && !are_separate(recent) && find_ties()) walk();
  recent.version = DictStorage::version(request.dict);
  recent.op = request.options.op;
  recent.absent_is_zero = request.options.missing == Missing::zero;
  recent.rules = request.options.rules;
  recent.is_complete = definitions_.size() == 0 && tied_to_.empty();
  return *leaves_;
}

void Flattener::forget_keys() {
  for (Recent& recent : recent_) recent.is_complete = false;
}

inline Flattener::Recent& Flattener::find_recent() {
  const std::uint64_t version = DictStorage::known_version(request_->dict);
  for (Recent& recent : recent_) {
    if (version == 0 || recent.version == version) return recent;
  }
  last_replaced_ = last_replaced_ % (recent_.size() - 1) + 1;
  return recent_[last_replaced_];
}

inline void Flattener::read_options() {
  const ReduceOptions& options = request_->options;
  check_choice(options.op, options.weight.value, nullptr);
  std::vector<double>& weights = leaves_->weights;
  weights.resize(1);
  weights[0] = options.weight.value + 0.0;  // never -0, which would turn a sum's identity into +0
  for (const KeyRule& rule : options.rules) {
    check_choice(rule.op.value_or(Op::sum), rule.weight.value_or(1).value, &rule.key);
    if (rule.key.keys().empty()) throw Error(Errc::invalid_argument, "a rule has an empty path");
    // Rules before it that have no weight get this one too, which no leaf refers to.
    if (rule.weight) weights.resize(2 + (&rule - options.rules.data()), rule.weight->value + 0.0);
  }
}

inline bool Flattener::is_alike(const Recent& recent) const {
  const ReduceOptions& options = request_->options;
  return recent.is_complete && recent.version == DictStorage::known_version(request_->dict) &&
         recent.op == options.op && recent.absent_is_zero == (options.missing == Missing::zero) &&
         std::ranges::equal(recent.rules, options.rules, [](const KeyRule& a, const KeyRule& b) {
           return a.key == b.key && a.op == b.op && a.weight.has_value() == b.weight.has_value();
         });
}

inline void Flattener::begin() {
  Leaves& leaves = *leaves_;
  if (leaves.any_skipped) {
    for (Leaf& leaf : leaves.all) leaf.is_skipped = false;
  }
  leaves.scattered.clear();
  leaves.any_on_device = leaves.any_skipped = leaves.any_integer_mean = false;
  definitions_.clear();
}

inline void Flattener::take_tensor(Leaf& leaf, const Tensor& tensor) {
  const TensorState& state = TensorAccess::state(tensor);
  leaf.elements = state.data;
  if (!state.device.is_host() || !state.strides.empty() || !state.writable || is_complex(state.dtype) ||
      (leaf.op() == Op::mean && (is_integral(state.dtype) || leaves_->weights[leaf.weight] != 1))) {
    check_tensor(leaf, tensor);
  }
}

void Flattener::count_tensor(const Leaf& leaf, const Tensor& tensor) {
  if (is_single_number(TensorAccess::state(tensor))) return;
  leaves_->tensor_bytes += tensor.byte_size();
  if (leaves_->tensor_bytes > std::min<std::uint64_t>(request_->limits.max_bytes, INT64_MAX)) [[unlikely]] {
    refuse(Errc::limit_exceeded, leaf.value,
           fmt::format("takes the tensors past max_bytes, which is {}", request_->limits.max_bytes));
  }
}

void Flattener::check_tensor(Leaf& leaf, const Tensor& tensor) {
  const DType dtype = tensor.dtype();
  const auto op = leaf.op();
  const auto refuse_tensor = [&](const std::string& why) {
    refuse(Errc::invalid_argument, leaf.value, "is " + describe(*leaf.value) + ", " + why);
  };
  if (!tensor.device().is_host()) devices_.bind(tensor.device());
  leaves_->any_on_device |= !tensor.device().is_host();
  if (!tensor.device().is_host() || !tensor.is_contiguous()) {
    leaves_->scattered.push_back(static_cast<std::uint32_t>(&leaf - leaves_->all.data()));
    leaf.elements = nullptr;
  }
  if (is_complex(dtype) && op != Op::sum && op != Op::mean && op != Op::product)
    refuse_tensor(fmt::format("and complex numbers have no {}", name(op)));
  if (request_->in_place && !tensor.is_writable()) refuse_tensor("a view of const memory");
  if (op != Op::mean) return;
  if (request_->in_place && is_integral(dtype)) refuse_tensor("which cannot hold a mean; use all_reduce, or a sum");
  if (is_single_number(TensorAccess::state(tensor))) return;
  leaves_->any_integer_mean |= is_integral(dtype);
  const Wide wide = recipe_for(dtype, Op::mean, true, false).wide;
  const double weight = leaves_->weights[leaf.weight];
  if ((wide == Wide::f32 || wide == Wide::c64) && weight != 0 &&
      (weight < kSmallestF32Weight || weight > kLargestF32Weight)) {
    refuse_tensor(
        fmt::format("whose mean is taken in f32, where the weight {} is out of range; rescale the weights", weight));
  }
}

inline void Flattener::take(Leaf& leaf, const Value& bare_value) {
  if (bare_value.kind() == Kind::tensor) {
    take_tensor(leaf, bare_value.as<Tensor>());
  } else if (bare_value.kind() >= Kind::list) {
    leaf.version = version_of(bare_value);
  } else {
    leaf.bits = ValueAccess::bits(bare_value);
  }
}

/// False if some value has not the form that it had. Containers come first, so no pointer is followed unchecked.
inline bool Flattener::refresh(Recent& recent) {
  begin();
  bool is_separate = std::exchange(recent.is_separate, false);  // unknown, should a tensor be refused on the way
  const auto refresh_real = [](Leaf& leaf) {
    if (leaf.value->kind() != Kind::real) return false;
    leaf.bits = ValueAccess::bits(*leaf.value);
    return true;
  };
  const std::span<Leaf> all = leaves_->all;
  const std::size_t leading = leaves_->leading_reals;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < leading; ++i) {
    if (!refresh_real(all[i])) return false;
  }
  for (Leaf& leaf : all.subspan(leading)) {
    if (leaf.is_real) {
      if (!refresh_real(leaf)) return false;
    } else if (leaf.value != nullptr) {
      const Value* inner = match(leaf.form(), *leaf.value);
      if (inner == nullptr) return false;
      if (inner->kind() == Kind::tensor) {
        const void* const before = leaf.elements;
        take_tensor(leaf, inner->as<Tensor>());
        is_separate &= leaf.elements == before;
      } else if (inner->kind() < Kind::list) {
        leaf.bits = ValueAccess::bits(*inner);
      } else if (version_of(*inner) != leaf.version) {
        return false;
      }
    }
  }
  recent.is_separate = is_separate && leaves_->scattered.empty();
  return true;
}

void Flattener::add_entries(std::size_t count) {
  entries_ += count;
  if (entries_ > request_->limits.max_entries) throw_too_many(request_->limits.max_entries);
  if (leaves_->all.size() < entries_) leaves_->resize(entries_);
}

inline Flattener::Step Flattener::descend(const Step& parent, const Key& key) const {
  const std::uint64_t hash = child_hash(parent.hash, key);
  KeyNode* node = parent.node != nullptr ? table_->index().find(parent.node, key, hash) : nullptr;
  Step step{&parent, &key, node, hash, parent.depth, parent.op, parent.weight};
  if (!rules_.empty()) apply_rules(step);
  return step;
}

void Flattener::apply_rules(Step& step) const {
  auto entry = std::lower_bound(rules_.begin(), rules_.end(), std::pair(step.hash, 0U));
  for (; entry != rules_.end() && entry->first == step.hash; ++entry) {
    const KeyRule& rule = request_->options.rules[entry->second];
    if (!step.is_at(rule.key.keys())) continue;
    step.op = rule.op.value_or(step.op);
    if (rule.weight) step.weight = 1 + entry->second;
  }
}

inline Leaf& Flattener::add_leaf(const Value* value, const Slot* slot, Op op, std::uint32_t weight) {
  const bool is_real = value != nullptr && value->kind() == Kind::real && op < Op::any;
  leaves_->slots[walked_] = slot;
  return leaves_->all[walked_++] = {
             value, slot != nullptr ? &slot->form : nullptr, {}, weight, static_cast<std::uint8_t>(op), false, is_real};
}

/// Does what visit() does for a run of reals whose slots are at hand, with its state in registers. Gives the run's end.
inline Flattener::Entry Flattener::visit_reals(const Step& parent, Entry entry) {
  if (parent.node == nullptr || !rules_.empty() || parent.op >= Op::any) return entry;
  const Step above = parent;
  const Form::Head real = head_of(Category::number, above.op, DType::f64);  // which is all there is to its form
  const KeyTable::Index index = table_->index();
  Leaf* const leaves = leaves_->all.data();
  const Slot** const slots = leaves_->slots.data();
  std::size_t next = walked_;
  for (; entry != Entry() && entry->value.kind() == Kind::real; ++entry) {
    const KeyNode* node = index.find(above.node, entry->key, child_hash(above.hash, entry->key));
    const Slot* slot = node != nullptr ? node->recent : nullptr;
    if (slot == nullptr || slot->form.head != real) break;
    slots[next] = slot;
    leaves[next++] = {&entry->value, &slot->form, {ValueAccess::bits(entry->value)}, above.weight, real.op_code,
                      false,         true};
  }
  walked_ = next;
  return entry;
}

void Flattener::visit_entries(const Step& parent, const Dict& dict) {
  constexpr std::size_t kPrefetched = 256;
  add_entries(dict.size());
  if (const KeyTable::Index index = table_->index(); index.is_large()) {
    Entry entry = dict.begin();
    for (std::size_t left = std::min(dict.size(), kPrefetched); left != 0; --left, ++entry)
      index.prefetch(child_hash(parent.hash, entry->key));
  }
  for (Entry entry = dict.begin(); (entry = visit_reals(parent, entry)) != dict.end(); ++entry)
    visit(descend(parent, entry->key), entry->value);
}

void Flattener::walk() {
  begin();
  leaves_->tensor_bytes = 0;
  leaves_->covering_plan = 0;
  walked_tensors_.clear();
  const ReduceOptions& options = request_->options;
  rules_.clear();
  for (const KeyRule& rule : options.rules) rules_.emplace_back(path_hash(rule.key.keys()), rules_.size());
  std::ranges::sort(rules_);

  const Step root{nullptr, nullptr, &table_->root(), 0, 1, options.op, 0};
  entries_ = walked_ = 0;
  visit_entries(root, request_->dict);
  leaves_->resize(walked_);
  leaves_->leading_reals =
      static_cast<std::size_t>(std::ranges::find(leaves_->all, false, &Leaf::is_real) - leaves_->all.begin());
  if (options.missing != Missing::zero) return;
  // A key that this rank lacks counts with this rank's weight for it, which only this rank's rules can tell.
  std::unordered_set<std::uint64_t> added;
  for (const KeyRule& rule : options.rules) {
    if (rule.weight && rule.key.keys().size() <= request_->limits.max_depth) add_rule(root, rule.key.keys(), added);
  }
}

void Flattener::visit(Step step, const Value& value) {
  const auto deepen = [&] {
    if (step.depth++ >= request_->limits.max_depth) throw_too_deep(request_->limits.max_depth);
  };
  const Value* inner = &value;
  for (; inner->kind() == Kind::tagged; inner = &ValueAccess::untagged(*inner)) deepen();
  const Slot* slot = step.node != nullptr ? step.node->recent : nullptr;
  if (slot == nullptr || !tied_to_.empty() || match(slot->form, value) == nullptr ||
      (slot->form.has_elements() && slot->form.op() != step.op))
    slot = find_slot(step, form_of(step, value));
  if (request_->in_place && inner->kind() == Kind::tensor) walked_tensors_.emplace_back(walked_, step.hash);
  Leaf& leaf = add_leaf(&value, slot, step.op, step.weight);
  take(leaf, *inner);
  if (inner->kind() == Kind::tensor) count_tensor(leaf, inner->as<Tensor>());

  if (inner->kind() < Kind::list) return;
  deepen();
  if (inner->kind() == Kind::dict) {
    visit_entries(step, inner->as<Dict>());
  } else {
    const auto& list = inner->as<List>();
    add_entries(list.size());
    for (std::size_t i = 0; i < list.size(); ++i) visit(descend(step, i), list[i]);
  }
}

Form Flattener::form_of(const Step& step, const Value& value) const {
  Form form;
  const Value* inner = &value;
  for (; inner->kind() == Kind::tagged; inner = &inner->untagged()) form.tags.emplace_back(inner->tag());
  if (inner->kind() == Kind::string || inner->kind() == Kind::bytes)
    refuse(Errc::invalid_argument, &value, "is " + describe(value) + ", which cannot be reduced; gather it instead");
  form.head = head_for(*inner, step.op, inner != &value);
  if (form.has_elements() && is_bitwise(step.op) && !is_integral(form.dtype())) {
    refuse(Errc::invalid_argument, &value,
           fmt::format("is {}, and {} takes only integers and bools", describe(value), name(step.op)));
  }
  form.extent = inner->kind() == Kind::list ? inner->as<List>().size() : is_scalar(*inner) ? 1 : 0;
  if (inner->kind() != Kind::tensor) return form;
  form.extent = inner->as<Tensor>().numel();
  form.shape = inner->as<Tensor>().shape();
  if (const auto tie = tied_to_.find(&value); tie != tied_to_.end()) {
    form.head.category = Category::tied;
    form.extent = tie->second;
  }
  return form;
}

/// Null if there is none yet, and then its definition is written.
const Slot* Flattener::find_slot(const Step& step, const Form& form) {
  const Slot* slot = step.node != nullptr ? table_->find(*step.node, form) : nullptr;
  if (slot == nullptr && step.parent->parent == nullptr) {
    KeyTable::write_definition({step.key, 1}, form, definitions_);
  } else if (slot == nullptr) {
    KeyTable::write_definition(step.keys(), form, definitions_);
  }
  return slot;
}

void Flattener::add_rule(const Step& parent, std::span<const Key> keys, std::unordered_set<std::uint64_t>& added) {
  const Step step = descend(parent, keys[0]);
  if (added.insert(step.hash).second) {
    leaves_->resize(walked_ + 1);
    add_leaf(nullptr, find_slot(step, {{Category::rule}}), Op::sum, step.weight);
  }
  if (keys.size() > 1) add_rule(step, keys.subspan(1), added);
}

void Flattener::refuse(Errc code, const Value* value, const std::string& why) const {
  throw Error(code, path_text(value) + ' ' + why);
}

std::string Flattener::path_text(const Value* value) const {
  std::vector<Key> keys;
  for (const Dict::Entry& entry : request_->dict) {
    if (find_path(entry.key, entry.value, value, keys)) break;
  }
  return describe(Path(std::span<const Key>(keys)));
}

}  // namespace dictcomm::detail
