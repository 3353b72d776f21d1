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

/// Cells are sorted by this, and those with the same lie side by side.
unsigned column_of(const Form& form) {
  if (form.category() == Category::number) return form.head.op_code;
  if (form.category() != Category::tensor) return UINT_MAX;
  return is_packed(form) ? (1U + form.head.dtype_code) << 8 | form.head.op_code : UINT_MAX - 1;
}

/// Whether it costs little to send a plan's columns for so few values.
bool is_worth_using(const Plan& plan, std::size_t values) { return plan.slots.size() <= 4 * values + 64; }

/// Whether the items' slots are some of the plan's, in its order. Calls `found(entry)` for each.
template <class Item, class SlotOf, class Found>
bool is_part_of(const Plan& plan, const std::vector<Item>& items, SlotOf slot_of, Found found) {
  const Slot* const* const slots = plan.slots.data();
  std::size_t entry = 0;
  std::size_t last = plan.slots.size() - items.size();  // beyond which the remaining items would not fit
  for (const Item& item : items) {
    while (slots[entry] != slot_of(item)) {
      if (++entry > last) return false;
    }
    found(static_cast<std::uint32_t>(entry++));
    ++last;
  }
  return true;
}

bool try_place(Leaves& leaves, const Plan& plan) {
  return is_part_of(
      plan, leaves.all, [](const Leaf& leaf) { return leaf.slot; },
      [entry = leaves.entries.data(), cell = leaves.cells.data(),
       known = plan.entries.data()](std::uint32_t at) mutable {
        *entry++ = at;
        *cell++ = known[at].cell;
      });
}

}  // namespace

Plan::Plan(Slots layout, KeyTable& table, bool wide) : slots(std::move(layout)), is_wide(wide) {
  find_cells(table);
  sort_cells();
  lay_out();
}

void Plan::find_cells(KeyTable& table) {
  const std::uint64_t visit = table.begin_visit();
  entries.reserve(slots.size());
  cells.reserve(slots.size());
  for (const Slot* slot : slots) {
    KeyNode& node = *slot->node;
    if (node.visit != visit) {
      const bool is_at_top = node.parent == &table.root();
      if (!is_at_top && node.parent->visit != visit) throw_corrupt("a key has no parent");
      node.visit = visit;
      node.cell = static_cast<std::uint32_t>(cells.size());
      cells.push_back({slot, is_at_top ? kNone : node.parent->cell, kNone, 0, Conflict::none});
    }
    Cell& cell = cells[node.cell];
    const Form& form = slot->form;
    entries.push_back({node.cell, form.is_value(), form.has_elements() && form.op() == Op::mean});
    has_means |= entries.back().is_mean;
    if (!form.is_value()) continue;
    if (!cell.slot->form.is_value()) cell.slot = slot;
    if (cell.slot != slot) cell.conflict = std::max(cell.conflict, conflict_between(cell.slot->form, form));
    has_conflict |= cell.conflict != Conflict::none;
    if (form.category() == Category::number && is_integral(form.dtype()) && form.op() < Op::any) cell.exact = 0;
  }
}

void Plan::sort_cells() {
  const auto column = [](const Cell& cell) { return column_of(cell.slot->form); };
  if (std::ranges::is_sorted(cells, {}, column)) return;
  std::vector<std::uint32_t> moved_to(cells.size());
  std::ranges::stable_sort(cells, {}, column);
  for (std::uint32_t cell = 0; cell < cells.size(); ++cell) moved_to[cells[cell].slot->node->cell] = cell;
  for (Cell& cell : cells) cell.parent = cell.parent != kNone ? moved_to[cell.parent] : kNone;
  for (Entry& entry : entries) entry.cell = moved_to[entry.cell];
}

void Plan::lay_out() {
  for (; numbers < cells.size() && cells[numbers].slot->form.category() == Category::number; ++numbers) {
    Cell& cell = cells[numbers];
    const Op op = cell.slot->form.op();
    if (columns.empty() || columns.back().op != op) {
      const Op on_reals = op == Op::any ? Op::max : op == Op::all ? Op::min : op;  // whose reals are 0 and 1
      columns.push_back({op, numbers, numbers, &kernels_for(recipe_for(DType::f64, on_reals, false, false))});
    }
    ++columns.back().end;
    if (cell.exact == kNone) continue;
    cell.exact = static_cast<std::uint32_t>(exacts.size());
    exacts.push_back(numbers);
  }
  starts.push_back(0);
  for (tensors_end = numbers; tensors_end < cells.size(); ++tensors_end) {
    const Form& form = cells[tensors_end].slot->form;
    if (form.category() != Category::tensor) break;
    if (tensors_end == numbers || !is_packed(form) || column_of(form) != column_of(cells[tensors_end - 1].slot->form))
      element_bytes = round_up(element_bytes, kElementAlignment);
    cells[tensors_end].offset = element_bytes;
    element_bytes = std::min(element_bytes + element_size(tensors_end), kEndless);
    tensor_bytes = std::min(tensor_bytes + form.extent * item_size(form.dtype()), kEndless);
    starts.push_back(starts.back() + form.extent);
  }
}

std::size_t Plan::element_size(std::uint32_t cell) const {
  const Form& form = cells[cell].slot->form;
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
    const std::uint32_t parent = cells[entry.cell].parent;
    if (weights[entry.cell] < 0) weights[entry.cell] = parent != kNone ? weights[parent] : top;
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
  leaves.cells.resize(size);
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
  Slots slots(size);
  std::ranges::transform(leaves.all, slots.begin(), &Leaf::slot);
  Plan& own = find_or_draft(slots);
  try_place(leaves, own);
  return own;
}

void PlanCache::move(Leaves& leaves, const Plan& plan) const {
  const std::uint64_t visit = plan.mark_slots(*table_);
  leaves.covering_plan = 0;
  leaves.forget_index();
  for (std::size_t i = 0; i < leaves.all.size(); ++i) {
    const Slot& slot = *leaves.all[i].slot;
    if (slot.visit != visit) throw_corrupt("the ranks' keys have lost one of this rank's");
    leaves.entries[i] = slot.entry;
    leaves.cells[i] = plan.entries[slot.entry].cell;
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
                            is_part_of(plan, other->slots, std::identity(), [](std::uint32_t /*entry*/) {});
  }
}

}  // namespace dictcomm::detail
