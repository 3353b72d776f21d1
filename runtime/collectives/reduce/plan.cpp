#include "runtime/collectives/reduce/plan.hpp"

#include <algorithm>
#include <numeric>

#include "runtime/collectives/reduce/tensor_job.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kMostPlans = 16;
// No message is as long, so a plan for tensors that no memory could hold fits none.
constexpr std::size_t kEndless = std::size_t{1} << 62;

Plan::Conflict conflict_between(const Form& a, const Form& b) {
  if (a.category() != b.category() || a.extent != b.extent ||
      (a.category() == Category::tensor && (a.dtype() != b.dtype() || a.shape != b.shape)))
    return Plan::Conflict::types;
  return a.op() != b.op() ? Plan::Conflict::ops : Plan::Conflict::none;
}

bool is_packed(const Form& form) { return form.extent * item_size(form.dtype()) <= Plan::kPackedBytes; }

/// Fields are sorted by this, and those with the same lie side by side.
unsigned column_of(const Form& form) {
  if (form.category() == Category::number) return form.head.op_code;
  if (form.category() != Category::tensor) return UINT_MAX;
  return is_packed(form) ? (1U + form.head.dtype_code) << 8 | form.head.op_code : UINT_MAX - 1;
}

/// Whether it costs little to send a plan's columns for so few values.
bool is_worth_using(const Plan& plan, std::size_t values) { return plan.slots.size() <= 4 * values + 64; }

/// Whether the slots are some of the plan's, in its order. Calls `found(entry)` for each.
template <class Found>
bool is_part_of(const Plan& plan, const Slots& part, Found found) {
  if (part.size() == plan.slots.size() && part != plan.slots) return false;
  const Slot* const* const slots = plan.slots.data();
  std::size_t entry = 0;
  std::size_t last = plan.slots.size() - part.size();  // beyond which the remaining ones would not fit
  for (const Slot* slot : part) {
    // Where the slot lay last time saves a search, whose length no processor could predict.
    if (const std::size_t hint = slot->entry; hint >= entry && hint <= last && slots[hint] == slot) [[likely]] {
      entry = hint;
    } else {
      entry = static_cast<std::size_t>(std::find(slots + entry, slots + last + 1, slot) - slots);
      if (entry > last) return false;
      slot->entry = static_cast<std::uint32_t>(entry);
    }
    found(static_cast<std::uint32_t>(entry++));
    ++last;
  }
  return true;
}

bool try_place(Leaves& leaves, const Plan& plan) {
  return is_part_of(plan, leaves.slots,
                    [entry = leaves.entries.data(), field = leaves.fields.data(),
                     known = plan.entries.data()](std::uint32_t at) mutable {
                      *entry++ = at;
                      *field++ = known[at].field;
                    });
}

}  // namespace

Given Given::by(const Form& form) {
  if (!form.has_elements()) return {};
  const std::uint32_t dtype = 1U << form.head.dtype_code;
  return {dtype,
          form.is_tensor() ? dtype : 0,
          static_cast<std::uint8_t>(form.shape.size()),
          form.is_on_device(),
          !form.is_on_device(),
          form.head == head_of(Category::number, form.op(), DType::f64) && form.op() < Op::any};
}

void Given::add(const Given& other) {
  dtypes |= other.dtypes;
  tensor_dtypes |= other.tensor_dtypes;
  dimensions = std::max(dimensions, other.dimensions);
  on_device |= other.on_device;
  on_host |= other.on_host;
  is_real &= other.is_real;
}

Plan::Plan(Slots layout, KeyTable& table, bool wide) : slots(std::move(layout)), is_wide(wide) {
  find_fields(table);
  sort_fields();
  lay_out();
}

void Plan::find_fields(KeyTable& table) {
  const std::uint64_t visit = table.begin_visit();
  entries.reserve(slots.size());
  fields.reserve(slots.size());
  for (const Slot* slot : slots) {
    KeyNode& node = *slot->node;
    if (node.visit != visit) {
      const bool is_at_top = node.parent == &table.root();
      if (!is_at_top && node.parent->visit != visit) throw_corrupt("a key has no parent");
      node.visit = visit;
      node.field = static_cast<std::uint32_t>(fields.size());
      fields.push_back({slot, is_at_top ? kNone : node.parent->field, kNone, 0, Conflict::none});
    }
    Field& field = fields[node.field];
    const Form& form = slot->form;
    entries.push_back({node.field, field.parent, Given::by(form), form.category() == Category::rule, form.is_value(),
                       form.has_elements() && form.op() == Op::mean});
    has_means |= entries.back().is_mean;
    if (!form.is_value()) continue;
    if (!field.slot->form.is_value()) field.slot = slot;
    if (field.slot != slot) field.conflict = std::max(field.conflict, conflict_between(field.slot->form, form));
    has_conflict |= field.conflict != Conflict::none;
    if (form.category() == Category::number && is_integral(form.dtype()) && !is_logical(form.op())) field.exact = 0;
  }
}

void Plan::sort_fields() {
  const auto column = [](const Field& field) { return column_of(field.slot->form); };
  if (std::ranges::is_sorted(fields, {}, column)) return;
  std::vector<std::uint32_t> moved_to(fields.size());
  std::ranges::stable_sort(fields, {}, column);
  for (std::uint32_t field = 0; field < fields.size(); ++field) moved_to[fields[field].slot->node->field] = field;
  for (Field& field : fields) field.parent = field.parent != kNone ? moved_to[field.parent] : kNone;
  for (Entry& entry : entries) {
    entry.field = moved_to[entry.field];
    entry.parent = fields[entry.field].parent;
  }
}

void Plan::lay_out() {
  for (; numbers < fields.size() && fields[numbers].slot->form.category() == Category::number; ++numbers) {
    Field& field = fields[numbers];
    const Op op = field.slot->form.op();
    if (columns.empty() || columns.back().op != op) {
      // The reals of a logical operation are 0 and 1, and those of a bitwise one are not used.
      const Op on_reals = op == Op::all ? Op::min : op >= Op::any ? Op::max : op;
      columns.push_back({op, numbers, numbers, &kernels_for(recipe_for(DType::f64, on_reals, false, false))});
    }
    ++columns.back().end;
    if (field.exact == kNone) continue;
    field.exact = static_cast<std::uint32_t>(exacts.size());
    exacts.push_back(numbers);
  }
  starts.push_back(0);
  for (tensors_end = numbers; tensors_end < fields.size(); ++tensors_end) {
    const Form& form = fields[tensors_end].slot->form;
    if (form.category() != Category::tensor) break;
    if (tensors_end == numbers || !is_packed(form) || column_of(form) != column_of(fields[tensors_end - 1].slot->form))
      element_bytes = round_up(element_bytes, kElementAlignment);
    fields[tensors_end].offset = element_bytes;
    element_bytes = std::min(element_bytes + element_size(tensors_end), kEndless);
    tensor_bytes = std::min(tensor_bytes + form.extent * item_size(form.dtype()), kEndless);
    starts.push_back(starts.back() + form.extent);
  }
}

std::size_t Plan::element_size(std::uint32_t field) const {
  const Form& form = fields[field].slot->form;
  return form.extent * (is_wide ? eager_kernels(form.dtype(), form.op()).wide_size : item_size(form.dtype()));
}

std::uint64_t Plan::mark_slots(KeyTable& table) const {
  const std::uint64_t visit = table.begin_visit();
  for (std::uint32_t entry = 0; entry < slots.size(); ++entry) {
    slots[entry]->visit = visit;
    slots[entry]->entry = entry;
  }
  return visit;
}

void Plan::inherit(double* weights, double top) const {
  for (const Entry& entry : entries) {
    if (weights[entry.field] < 0) weights[entry.field] = entry.parent != kNone ? weights[entry.parent] : top;
  }
}

void PlanCache::reset(KeyTable& table) {
  table_ = &table;
  plans_.clear();
  drafts_.clear();
}

Plan& PlanCache::choose(Leaves& leaves, std::size_t most_bytes) {
  const std::size_t size = leaves.all.size();
  for (const auto& plan : plans_) {
    if (plan->number == leaves.covering_plan && !plan->is_superseded) return *plan;
  }
  leaves.covering_plan = 0;
  leaves.fields.resize(size);
  leaves.entries.resize(size);
  leaves.forget_index();
  for (const auto& plan : plans_) {
    if (plan->slots.size() != size || plan->is_superseded || !try_place(leaves, *plan)) continue;
    leaves.covering_plan = plan->number;
    return *plan;
  }
  for (const auto& plan : plans_) {
    if (plan->slots.size() > size && !plan->is_superseded && is_worth_using(*plan, size) &&
        plan->tensor_bytes <= most_bytes && try_place(leaves, *plan))
      return *plan;
  }
  drafts_.clear();  // of a call that has failed
  Plan& own = find_or_draft(leaves.slots);
  try_place(leaves, own);
  return own;
}

void PlanCache::move(Leaves& leaves, const Plan& plan) const {
  const std::uint64_t visit = plan.mark_slots(*table_);
  leaves.covering_plan = 0;
  leaves.forget_index();
  for (std::size_t i = 0; i < leaves.all.size(); ++i) {
    const Slot& slot = *leaves.slots[i];
    if (slot.visit != visit) throw_corrupt("the ranks' keys have lost one of this rank's");
    leaves.entries[i] = slot.entry;
    leaves.fields[i] = plan.entries[slot.entry].field;
  }
}

Plan& PlanCache::at(std::uint32_t number) const {
  for (const auto& plan : plans_) {
    if (plan->number == number) return *plan;
  }
  throw_corrupt("a message uses a plan that this rank has not");
}

Plan& PlanCache::find_or_draft(const Slots& slots) {
  for (const auto* list : {&plans_, &drafts_}) {
    for (const auto& plan : *list) {
      if (plan->slots == slots) return *plan;
    }
  }
  return *drafts_.emplace_back(std::make_unique<Plan>(slots, *table_, is_wide_));
}

void PlanCache::promote(Plan& plan) {
  const auto is_it = [&plan](const auto& other) { return other.get() == &plan; };
  if (plan.number == 0) {
    // After 2^32 plans the numbers start again, and skip those in use.
    do {
      ++last_number_;
    } while (last_number_ == 0 ||
             std::ranges::any_of(plans_, [this](const auto& other) { return other->number == last_number_; }));
    plan.number = last_number_;
    plans_.insert(plans_.begin(), std::move(*std::ranges::find_if(drafts_, is_it)));
    std::size_t entries = 0;
    for (const auto& each : plans_) entries += each->slots.size();
    for (; plans_.size() > 2 && (plans_.size() > kMostPlans || entries > most_entries_); plans_.pop_back())
      entries -= plans_.back()->slots.size();
  } else {
    const auto found = std::ranges::find_if(plans_, is_it);
    std::rotate(plans_.begin(), found, found + 1);
  }
}

void PlanCache::supersede_parts_of(const Plan& plan) {
  for (const auto& other : plans_) {
    other->is_superseded |= other->slots.size() < plan.slots.size() && is_worth_using(plan, other->slots.size()) &&
                            is_part_of(plan, other->slots, [](std::uint32_t /*entry*/) {});
  }
}

}  // namespace dictcomm::detail
