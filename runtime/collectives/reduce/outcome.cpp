#include "runtime/collectives/reduce/outcome.hpp"

#include <algorithm>
#include <unordered_map>

#include "runtime/collectives/reduce/number.hpp"

namespace dictcomm::detail {
namespace {

template <class T>
bool same_bytes(const std::vector<T>& a, const std::vector<T>& b) {
  return a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0;
}

/// Whether some rank gave this single number as an integer tensor, which in place could not take the result.
bool mixes_floats_into_integers(const Outcome::Row& row) {
  return (row.tensor_dtypes & kIntegerDTypes) != 0 && (row.dtypes & ~kIntegerDTypes) != 0 && row.form().op() < Op::any;
}

}  // namespace

const std::shared_ptr<Outcome>& Outcome::of(Partial& total, const Terms& terms,
                                            const std::shared_ptr<KeyTable>& table) {
  std::shared_ptr<Outcome>& kept = total.plan->outcomes[total.is_regular ? 1 : 0];
  if (kept && kept->terms == terms &&
      (total.is_regular || (same_bytes(kept->firsts_, total.firsts) && same_bytes(kept->counts_, total.counts)))) {
    kept->is_repeated = true;
    return kept;
  }
  // It is taken out while it is incomplete. The copy also orders what follows after another thread's letting go.
  const std::shared_ptr<Outcome> outcome = kept.use_count() == 1 ? kept : std::make_shared<Outcome>();
  kept = nullptr;
  if (outcome->table_ != table) outcome->table_ = table;
  outcome->terms = terms;
  outcome->is_repeated = false;
  outcome->shelf = nullptr;
  outcome->by_hash_.clear();
  total.expand();
  outcome->find_rows(total);
  outcome->judge(*total.plan, total.ranks);
  outcome->find_jobs(total);
  if (!total.is_regular) {
    outcome->firsts_ = total.firsts;
    outcome->counts_ = total.counts;
  }
  return kept = outcome;
}

inline void Outcome::list(const Plan& plan, std::uint32_t entry) {
  const Slot* slot = plan.slots[entry];
  const Form& form = slot->form;
  if (form.category() == Category::rule) return;
  const std::uint32_t cell = plan.entries[entry].cell;
  Row& row = rows[cell];
  if (row.slot == nullptr) {
    const std::uint32_t parent = plan.cells[cell].parent;
    if (parent != Plan::kNone && rows[parent].slot == nullptr) throw_corrupt("a key has no parent");
    ++(parent != Plan::kNone ? rows[parent].children : top_level);
    order.push_back(cell);
    row.slot = slot;
  } else if (!row.form().is_value() && form.is_value()) {
    row.slot = slot;
  }
  if (!form.has_elements()) return;
  row.dtypes |= 1U << form.head.dtype_code;
  (form.is_on_device() ? row.on_device : row.on_host) = true;
  if (!form.is_tensor()) return;
  row.tensor_dtypes |= 1U << form.head.dtype_code;
  row.dimensions = std::max(row.dimensions, static_cast<std::uint8_t>(form.shape.size()));
}

void Outcome::find_rows(const Partial& total) {
  const Plan& plan = *total.plan;
  rows.resize(plan.cells.size());
  for (std::uint32_t cell = 0; cell < rows.size(); ++cell) {
    rows[cell] = {nullptr, total.counts[cell], 0, 0, 0, cell, 0, false, false, false};
  }
  order.clear();
  order.reserve(rows.size());
  later_.clear();
  top_level = 0;
  bool any_absent = false;
  for (std::uint32_t entry = 0; entry < plan.entries.size(); ++entry) {
    const std::uint32_t first = total.firsts[entry];
    if (first == 0) {
      list(plan, entry);
    } else if (first != Plan::kNone) {
      later_.push_back(std::uint64_t{first} << 32 | entry);
    } else {
      any_absent = true;
    }
  }
  is_uniform_part = any_absent && later_.empty();
  if (!std::ranges::is_sorted(later_)) std::ranges::sort(later_);
  for (const std::uint64_t entry : later_) list(plan, static_cast<std::uint32_t>(entry));
}

void Outcome::judge(const Plan& plan, std::uint32_t ranks) {
  const bool needs_all = terms.missing.value_or(Missing::error) == Missing::error;
  mismatch = incomplete = std::nullopt;
  bytes = new_bytes = 0;
  any_on_device = any_adds_zero = false;
  is_all_storage = true;
  bool any_tied = false;
  for (const std::uint32_t cell : order) {
    Row& row = rows[cell];
    const Form& form = row.form();
    const Counts& counts = row.counts;
    if (!form.is_value() && counts.holders != 0) throw_corrupt("a null has holders");
    if (!mismatch && ((plan.has_conflict && plan.cells[cell].conflict != Plan::Conflict::none) ||
                      (terms.in_place && mixes_floats_into_integers(row))))
      mismatch = cell;
    if (needs_all && !incomplete && counts.holders - (terms.missing ? counts.skipped : 0) != terms.active_ranks)
      incomplete = cell;
    any_adds_zero |= row.adds_zero =
        terms.missing == Missing::zero && counts.holders - counts.skipped != terms.active_ranks;
    any_on_device |= row.on_device;
    any_tied |= form.category() == Category::tied;
    is_uniform_part &= counts.holders == ranks || !form.is_value();
    is_all_storage &= counts.contributors == ranks && (form.category() != Category::number || row.tensor_dtypes != 0);
    if (form.category() == Category::tensor) {
      const std::uint64_t more = std::min(form.extent * item_size(recipe_of(row).output), UINT64_MAX - bytes);
      bytes += more;
      if (!terms.in_place || counts.holders != ranks) new_bytes += more;
    }
  }
  is_all_storage &= !any_tied && plan.entries.size() == plan.cells.size();
  if (any_tied && !mismatch) find_sources();
}

void Outcome::find_sources() {
  std::unordered_map<std::uint64_t, std::uint32_t> by_hash;
  for (const std::uint32_t cell : order) by_hash.emplace(rows[cell].slot->node->hash, cell);
  for (const std::uint32_t cell : order) {
    if (rows[cell].form().category() != Category::tied) continue;
    const auto source = by_hash.find(rows[cell].form().extent);
    if (source == by_hash.end()) throw_corrupt("a key is tied to one that no rank has");
    rows[cell].source = source->second;
  }
}

TensorJob Outcome::job_of(std::uint32_t cell) const {
  const Row& row = rows[cell];
  const Recipe recipe = recipe_of(row);
  return {.cell = cell,
          .recipe = recipe,
          .kernels = &kernels_for(recipe),
          .count = row.form().extent,
          .add_zero = row.adds_zero};
}

void Outcome::find_jobs(const Partial& total) {
  const Plan& plan = *total.plan;
  jobs.clear();
  if (mismatch) return;
  // Tensors can share a job if each rank has the same weight for them all.
  const auto can_share = [&](std::uint32_t cell) {
    const Row& row = rows[cell];
    return terms.packs && !row.on_device && row.form().extent * item_size(row.form().dtype()) <= Plan::kPackedBytes &&
           (total.is_regular || (row.counts.contributors == total.ranks && row.counts.weighted == 0));
  };
  for (std::uint32_t cell = plan.numbers; cell < plan.tensors_end; ++cell) {
    const Row& row = rows[cell];
    if (row.slot == nullptr || row.counts.contributors == 0 || row.form().extent == 0) continue;
    TensorJob* last = !jobs.empty() ? &jobs.back() : nullptr;
    if (last != nullptr && last->cell + last->cells == cell && last->recipe.input == row.form().dtype() &&
        last->recipe.op == row.form().op() && can_share(cell) && can_share(last->cell)) {
      last->starts = &plan.starts[last->cell - plan.numbers];
      last->count += row.form().extent;
      ++last->cells;
    } else {
      jobs.push_back(job_of(cell));
    }
  }
}

std::optional<std::uint32_t> Outcome::find(const Path& path) const {
  constexpr std::size_t kScannedRows = 64;
  const auto hash_of = [this](std::uint32_t cell) { return rows[cell].slot->node->hash; };
  const std::uint64_t hash = path_hash(path.keys());
  std::span<const std::uint32_t> candidates = order;
  if (order.size() > kScannedRows) {
    const std::lock_guard lock(mutex_);
    if (by_hash_.empty()) std::ranges::sort(by_hash_ = order, {}, hash_of);
    const auto first = std::partition_point(by_hash_.begin(), by_hash_.end(),
                                            [&](std::uint32_t cell) { return hash_of(cell) < hash; });
    candidates = {first,
                  std::find_if(first, by_hash_.end(), [&](std::uint32_t cell) { return hash_of(cell) != hash; })};
  }
  for (const std::uint32_t cell : candidates) {
    if (hash_of(cell) == hash && rows[cell].slot->node->path() == path) return cell;
  }
  return std::nullopt;
}

}  // namespace dictcomm::detail
