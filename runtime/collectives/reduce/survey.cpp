#include "runtime/collectives/reduce/survey.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "runtime/collectives/reduce/device_reduce.hpp"
#include "runtime/collectives/reduce/kernels.hpp"
#include "runtime/collectives/reduce/overlap.hpp"
#include "serialization/describe.hpp"
#include "serialization/frame.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

using Kind = Value::Kind;

// Beyond these, a weight times an ordinary value would leave f32's range.
constexpr double kSmallestF32Weight = 1e-12;
constexpr double kLargestF32Weight = 1e12;

void check_choice(Op op, double weight, const Path* rule) {
  const bool good_op = op >= Op::sum && op <= Op::all;
  if (good_op && (weight == 0 || is_usable_weight(weight))) return;
  const std::string where = rule != nullptr ? " for " + describe(*rule) : "";
  throw Error(Errc::invalid_argument,
              good_op
                  ? fmt::format("the weight{} is {}; it must be finite and not negative: 0, or from 1e-100 to 1e100",
                                where, weight)
                  : fmt::format("the operation{} is no Op", where));
}

bool find_path(const Value& within, const Value* wanted, std::vector<Key>& keys);

bool find_path(const Key& key, const Value& value, const Value* wanted, std::vector<Key>& keys) {
  keys.push_back(key);
  if (&value == wanted || find_path(bare(value), wanted, keys)) return true;
  keys.pop_back();
  return false;
}

bool find_path(const Dict& dict, const Value* wanted, std::vector<Key>& keys) {
  return std::any_of(dict.begin(), dict.end(),
                     [&](const auto& entry) { return find_path(entry.key, entry.value, wanted, keys); });
}

bool find_path(const Value& within, const Value* wanted, std::vector<Key>& keys) {
  if (within.kind() == Kind::dict) return find_path(within.as<Dict>(), wanted, keys);
  for (std::size_t i = 0; within.kind() == Kind::list && i < within.as<List>().size(); ++i) {
    if (find_path(i, within.as<List>()[i], wanted, keys)) return true;
  }
  return false;
}

}  // namespace

std::vector<Key> Survey::Step::keys() const {
  if (parent == nullptr) return {};
  std::vector<Key> keys = parent->keys();
  keys.push_back(*key);
  return keys;
}

bool Survey::Step::is_at(std::span<const Key> path) const {
  if (parent == nullptr || path.empty()) return parent == nullptr && path.empty();
  return *key == path.back() && parent->is_at(path.first(path.size() - 1));
}

void Survey::run(const Request& request, KeyTable& table) {
  request_ = &request;
  table_ = &table;
  clear();
  check_options();
  if (!tied_to_.empty()) tied_to_.clear();
  walk();
  if (request.in_place && find_ties()) walk();
}

void Survey::check_options() {
  const ReduceOptions& options = request_->options;
  check_choice(options.op, options.weight.value, nullptr);
  rules_.clear();
  for (const KeyRule& rule : options.rules) {
    check_choice(rule.op.value_or(Op::sum), rule.weight.value_or(1).value, &rule.key);
    if (rule.key.keys().empty()) throw Error(Errc::invalid_argument, "a rule has an empty path");
    rules_.emplace_back(path_hash(rule.key.keys()), &rule);
  }
  std::sort(rules_.begin(), rules_.end());
}

void Survey::walk() {
  held_.clear();
  tensors_.clear();
  tensor_bytes_ = 0;
  any_on_device_ = false;
  definitions_.clear();
  const ReduceOptions& options = request_->options;
  const Step root{nullptr, nullptr, &table_->root(), 0, 1, options.op, options.weight.value};
  entries_ = 0;
  add_entries(request_->dict.size());
  for (const auto& [key, value] : request_->dict) visit(root, key, value);
  if (options.missing != Missing::zero) return;
  // A key that this rank lacks counts with this rank's weight for it, which only this rank's rules can tell.
  for (const KeyRule& rule : options.rules) {
    if (rule.weight && rule.key.keys().size() <= request_->limits.max_depth) hold_rule(root, rule.key.keys());
  }
}

void Survey::add_entries(std::size_t count) {
  entries_ += count;
  if (entries_ > request_->limits.max_entries) throw_too_many(request_->limits.max_entries);
}

inline Survey::Step Survey::descend(const Step& parent, const Key& key) const {
  const std::uint64_t hash = child_hash(parent.hash, key);
  KeyNode* node = parent.node != nullptr ? table_->child(parent.node, key, hash) : nullptr;
  Step step{&parent, &key, node, hash, parent.depth, parent.op, parent.weight};
  if (!rules_.empty()) apply_rules(step);
  return step;
}

void Survey::apply_rules(Step& step) const {
  const auto before = [](const auto& rule, std::uint64_t hash) { return rule.first < hash; };
  auto entry = std::lower_bound(rules_.begin(), rules_.end(), step.hash, before);
  for (; entry != rules_.end() && entry->first == step.hash; ++entry) {
    const KeyRule& rule = *entry->second;
    if (!step.is_at(rule.key.keys())) continue;
    step.op = rule.op.value_or(step.op);
    step.weight = rule.weight.value_or(step.weight).value;
  }
}

inline void Survey::visit(const Step& parent, const Key& key, const Value& value) {
  Step step = descend(parent, key);
  // A scalar has no more to its form than the head.
  if (is_scalar(value) && step.node != nullptr) {
    const Slot* slot = step.node->recent;
    if (slot != nullptr && slot->form.head == head_of(Category::number, step.op, scalar_dtype(value.kind()))) {
      held_.push_back({slot, &value, &ValueAccess::bits(value), step.weight, step.hash, step.op, Role::counts});
      return;
    }
  }
  visit_general(step, value);
}

void Survey::visit_general(Step& step, const Value& value) {
  Form form;
  const Value* inner = &value;
  const auto deepen = [&] {
    if (step.depth++ >= request_->limits.max_depth) throw_too_deep(request_->limits.max_depth);
  };
  for (; inner->kind() == Kind::tagged; inner = &inner->untagged()) {
    deepen();
    form.tags.emplace_back(inner->tag());
  }
  switch (inner->kind()) {
    case Kind::null:
      return hold(step, &value, nullptr, form);
    case Kind::dict:
      deepen();
      add_entries(inner->as<Dict>().size());
      form.head.category = Category::dict;
      hold(step, &value, nullptr, form);
      for (const auto& [key, child] : inner->as<Dict>()) visit(step, key, child);
      return;
    case Kind::list: {
      deepen();
      const auto& list = inner->as<List>();
      add_entries(list.size());
      form.head.category = list.empty() ? Category::null : Category::list;
      form.extent = list.size();
      hold(step, &value, nullptr, form);
      for (std::size_t i = 0; i < list.size(); ++i) visit(step, i, list[i]);
      return;
    }
    case Kind::tensor:
      describe_tensor(step, value, form);
      tensors_.push_back(held_.size());
      return hold(step, &value, nullptr, form);
    case Kind::string:
    case Kind::bytes:
      refuse(Errc::invalid_argument, &value, "is " + describe(value) + ", which cannot be reduced; gather it instead");
    default:
      form.head = head_of(Category::number, step.op, scalar_dtype(inner->kind()));
      form.extent = 1;
      return hold(step, &value, &ValueAccess::bits(*inner), form);
  }
}

void Survey::describe_tensor(const Step& step, const Value& value, Form& form) {
  const auto& tensor = value.as<Tensor>();
  const DType dtype = tensor.dtype();
  const bool is_number = tensor.numel() == 1 && !is_complex(dtype);
  const auto refuse_tensor = [&](const std::string& why) {
    refuse(Errc::invalid_argument, &value, "is " + describe(value) + ", " + why);
  };
  if (!tensor.device().is_host()) devices_.bind(tensor.device());
  any_on_device_ |= !tensor.device().is_host();
  if (is_complex(dtype) && step.op != Op::sum && step.op != Op::mean && step.op != Op::product) {
    refuse_tensor(fmt::format("and complex numbers have no {}", name(step.op)));
  }
  if (request_->in_place && !tensor.is_writable()) refuse_tensor("a view of const memory");
  if (step.op == Op::mean) {
    if (request_->in_place && is_integral(dtype)) refuse_tensor("which cannot hold a mean; use all_reduce, or a sum");
    const Wide wide = recipe_for(dtype, Op::mean, true, false).wide;
    if (!is_number && (wide == Wide::f32 || wide == Wide::c64) && step.weight != 0 &&
        (step.weight < kSmallestF32Weight || step.weight > kLargestF32Weight)) {
      refuse_tensor(fmt::format("whose mean is taken in f32, where the weight {} is out of range; rescale the weights",
                                step.weight));
    }
  }
  tensor_bytes_ += is_number ? 0 : tensor.byte_size();
  if (tensor_bytes_ > std::min<std::uint64_t>(request_->limits.max_bytes, INT64_MAX)) {
    refuse(Errc::limit_exceeded, &value,
           fmt::format("takes the tensors past max_bytes, which is {}", request_->limits.max_bytes));
  }
  form.head = head_of(is_number ? Category::number : Category::tensor, step.op, dtype);
  form.head.flags = Form::kTensor | (tensor.device().is_host() ? 0 : Form::kOnDevice);
  form.extent = tensor.numel();
  form.shape = tensor.shape();
  if (const auto tie = tied_to_.empty() ? tied_to_.end() : tied_to_.find(&value); tie != tied_to_.end()) {
    form.head.category = Category::tied;
    form.extent = tie->second;
  }
}

void Survey::hold(const Step& step, const Value* value, const void* elements, Form& form) {
  if (!form.tags.empty()) form.head.flags |= Form::kTagged;
  const Slot* slot = step.node != nullptr ? table_->find(*step.node, form) : nullptr;
  if (slot == nullptr && step.parent->parent == nullptr) {
    KeyTable::write_definition({step.key, 1}, form, definitions_);
  } else if (slot == nullptr) {
    KeyTable::write_definition(step.keys(), form, definitions_);
  }
  held_.push_back(
      {slot, value, elements, step.weight, step.hash, step.op, value != nullptr ? Role::counts : Role::rule});
}

void Survey::hold_rule(const Step& parent, std::span<const Key> keys) {
  const Step step = descend(parent, keys[0]);
  Form null;
  keys.size() == 1 ? hold(step, nullptr, nullptr, null) : hold_rule(step, keys.subspan(1));
}

bool Survey::find_ties() {
  std::vector<const Tensor*> tensors;
  tensors.reserve(tensors_.size());
  for (const std::size_t position : tensors_) tensors.push_back(&held_[position].value->as<Tensor>());
  const auto held = [this](std::size_t tensor) -> const Held& { return held_[tensors_[tensor]]; };
  const Overlaps overlaps = find_overlaps(tensors);
  if (overlaps.clash) {
    const auto [first, second] = *overlaps.clash;
    refuse(Errc::invalid_argument, held(first).value,
           fmt::format("overlaps {} in memory, so it cannot be reduced in place",
                       first == second ? "itself" : path_text(held(second).value)));
  }
  for (const std::vector<std::size_t>& tie : overlaps.ties) {
    // Ranks may list the keys in different orders, and must still pick the same one to reduce.
    const auto merit = [&](std::size_t tensor) {
      const std::uint64_t hash = held(tensor).hash;
      return std::pair(request_->holders != nullptr ? request_->holders->at(hash) : 0, ~hash);
    };
    const Held& chosen = held(std::ranges::max(tie, {}, merit));
    for (const std::size_t tensor : tie) {
      const Held& other = held(tensor);
      if (&other == &chosen) continue;
      tied_to_[other.value] = chosen.hash;
      if (other.op != chosen.op || (other.op == Op::mean && other.weight != chosen.weight)) {
        refuse(Errc::invalid_argument, other.value,
               "is the same tensor as " + path_text(chosen.value) + ", but has another operation or weight");
      }
    }
  }
  return !tied_to_.empty();
}

void Survey::read_elements(bool rides) {
  for (const std::size_t position : tensors_) {
    Held& held = held_[position];
    if (!held.slot->form.has_elements() || held.slot->form.is_on_device()) continue;
    const auto& tensor = held.value->as<Tensor>();
    held.elements = (tensor.is_contiguous() ? tensor : copies_.emplace_back(readable(tensor))).raw_data();
  }
  download([rides](const Held& held) { return rides || held.slot->form.category() == Category::number; });
}

void Survey::download(const std::function<bool(const Held&)>& wanted) {
  std::vector<Held*> chosen;
  std::vector<const Tensor*> tensors;
  for (const std::size_t position : tensors_) {
    Held& held = held_[position];
    if (!held.is_only_on_device() || !wanted(held)) continue;
    chosen.push_back(&held);
    tensors.push_back(&held.value->as<Tensor>());
  }
  if (chosen.empty()) return;
  Queue queue = devices_.queue(request_->options.stream);
  auto held = chosen.begin();
  for (Tensor& copy : copy_tensors(queue, tensors, Device()))
    (*held++)->elements = copies_.emplace_back(std::move(copy)).raw_data();
}

void Survey::find_non_finite() {
  const auto counts = [](const Held& held) { return held.slot->form.has_elements() && !held.is_weightless(); };
  std::vector<const Tensor*> on_device;
  for (const Held& held : held_) {
    if (counts(held) && held.is_only_on_device()) on_device.push_back(&held.value->as<Tensor>());
  }
  std::vector<bool> finite;
  if (!on_device.empty()) {
    Queue queue = devices_.queue(request_->options.stream);
    finite = finite_on_device(queue, on_device);
  }
  auto next = finite.begin();
  for (Held& held : held_) {
    const Form& form = held.slot->form;
    if (!counts(held) || (held.is_only_on_device() ? *next++ : all_finite(form.dtype(), held.elements, form.extent)))
      continue;
    if (request_->options.non_finite == NonFinite::error)
      refuse(Errc::non_finite, held.value, "holds a NaN or an infinity");
    held.role = Role::skipped;
  }
}

void Survey::write_note(ByteWriter& message, std::uint32_t flags) {
  const ReduceOptions& options = request_->options;
  if (definitions_.size() != 0) return message.put(NoteHead{0, NoteHead::kNewKeys, 0});
  // Merging along the tree needs the type to accumulate in, which for a mean of integers depends on all the weights.
  const bool rides =
      tensor_bytes_ <= (any_on_device_ ? request_->limits.eager_bytes : request_->eager_bytes) &&
      (request_->direct || std::none_of(tensors_.begin(), tensors_.end(), [this](std::size_t position) {
         const Form& form = held_[position].slot->form;
         return form.category() == Category::tensor && form.op() == Op::mean && is_integral(form.dtype());
       }));
  if (any_on_device_) devices_.ensure_spare(options.stream);
  if (!tensors_.empty()) read_elements(rides);
  if (options.non_finite != NonFinite::propagate) find_non_finite();
  flags |= (rides ? 0 : NoteHead::kTensorsFollow) | (tied_to_.empty() ? 0 : NoteHead::kTies);
  message.put(NoteHead{static_cast<std::uint32_t>(held_.size()), flags, options.weight.value});
  for (Held& held : held_) {
    const Form& form = held.slot->form;
    if (held.is_weightless()) held.role = Role::weightless;
    const bool has_weight = held.weight != options.weight.value;
    message.put(
        RecordWord{held.slot->id & (KeyTable::kMaxSlots - 1), static_cast<std::uint32_t>(held.role) & 3, has_weight});
    if (has_weight) message.put(held.weight);
    if (held.role != Role::counts) continue;
    if (form.category() == Category::number) {
      if ((form.head.flags & Form::kTensor) == 0) {
        message.put(*static_cast<const std::int64_t*>(held.elements));
      } else if (const Scalar scalar = read_scalar(form.dtype(), held.elements); is_integral(form.dtype())) {
        message.put(static_cast<std::uint64_t>(scalar.exact));
      } else {
        message.put(scalar.real);
      }
    } else if (form.category() == Category::tensor && rides) {
      message.align(kEagerAlignment);
      message.append({static_cast<const std::byte*>(held.elements), form.extent * item_size(form.dtype())});
    }
  }
}

std::string Survey::path_text(const Value* value) const {
  std::vector<Key> keys;
  find_path(request_->dict, value, keys);
  return describe(Path(std::span<const Key>(keys)));
}

void Survey::refuse(Errc code, const Value* value, const std::string& why) const {
  throw Error(code, path_text(value) + ' ' + why);
}

}  // namespace dictcomm::detail
