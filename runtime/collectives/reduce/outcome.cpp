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
  return (row.given.tensor_dtypes & kIntegerDTypes) != 0 && (row.given.dtypes & ~kIntegerDTypes) != 0 &&
         row.form().op() < Op::any;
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
  outcome->builds = 0;
  outcome->shelf = nullptr;
  outcome->by_hash_.clear();
  total.expand();
  outcome->list_entries(total);
  outcome->find_rows(total);
  outcome->find_faults(*total.plan);
  outcome->take_stock(*total.plan, total.ranks);
  outcome->find_jobs(total);
  if (!total.is_regular) {
    outcome->firsts_ = total.firsts;
    outcome->counts_ = total.counts;
  }
  return kept = outcome;
}

/// Rank 0's come first, then those that only later ranks have. Which those are is random, so no branch depends on it.
inline void Outcome::list_entries(const Partial& total) {
  const std::span<const std::uint32_t> firsts = total.firsts;
  listed_.resize(2 * firsts.size());
  std::uint64_t* const begin = listed_.data();
  std::uint64_t* const later = begin + firsts.size();
  std::uint64_t* end = begin;
  std::uint64_t* later_end = later;
  for (std::uint32_t entry = 0; entry < firsts.size(); ++entry) {
    const std::uint32_t first = firsts[entry];
    *end = *later_end = std::uint64_t{first} << 32 | entry;
    end += static_cast<int>(first == 0);
    later_end += static_cast<int>(first - 1 < Plan::kNone - 1);
  }
  is_uniform_part = end != later && later_end == later;
  if (!std::is_sorted(later, later_end)) std::sort(later, later_end);
  listed_.erase(listed_.begin() + (end - begin), listed_.begin() + (later - begin));
  listed_.resize((end - begin) + (later_end - later));
}

inline void Outcome::find_rows(const Partial& total) {
  const Plan& plan = *total.plan;
  rows.resize(plan.fields.size());
  if (!rows.empty()) std::memset(rows.data(), 0, rows.size() * sizeof(Row));
  order.resize(rows.size());
  Row* const all = rows.data();
  std::uint32_t* next = order.data();
  const Plan::Entry* const entries = plan.entries.data();
  const Slot* const* const slots = plan.slots.data();
  const Counts* const counts = total.counts.data();
  std::uint32_t at_top = 0;
  bool on_device = false;
  for (const std::uint64_t listed : listed_) {
    const auto position = static_cast<std::uint32_t>(listed);
    const Plan::Entry& entry = entries[position];
    if (entry.is_rule) continue;
    on_device |= entry.given.on_device;
    Row& row = all[entry.field];
    if (row.slot != nullptr) [[unlikely]] {
      if (!row.form().is_value() && entry.is_value) row.slot = slots[position];
      row.given.add(entry.given);
      continue;
    }
    if (entry.parent == Plan::kNone) {
      ++at_top;
    } else {
      if (all[entry.parent].slot == nullptr) throw_corrupt("a key has no parent");
      ++all[entry.parent].children;
    }
    row.slot = slots[position];
    row.counts = counts[entry.field];
    row.given = entry.given;
    *next++ = row.source = entry.field;
  }
  order.resize(static_cast<std::size_t>(next - order.data()));
  top_level = at_top;
  any_on_device = on_device;
}

inline void Outcome::find_faults(const Plan& plan) {
  const auto first_field = [this](auto is_at_fault) {
    const auto found = std::ranges::find_if(order, is_at_fault);
    return found != order.end() ? std::optional(*found) : std::nullopt;
  };
  mismatch = incomplete = std::nullopt;
  if (plan.has_conflict || terms.in_place) {
    mismatch = first_field([&](std::uint32_t field) {
      return plan.fields[field].conflict != Plan::Conflict::none ||
             (terms.in_place && mixes_floats_into_integers(rows[field]));
    });
  }
  if (terms.missing.value_or(Missing::error) == Missing::error) {
    incomplete = first_field([this](std::uint32_t field) {
      return rows[field].counts.holders - (terms.missing ? rows[field].counts.skipped : 0) != terms.active_ranks;
    });
  }
}

inline void Outcome::take_stock(const Plan& plan, std::uint32_t ranks) {
  const auto all_rows = [this](auto test) {
    return std::ranges::all_of(order, [&](std::uint32_t field) { return test(rows[field]); });
  };
  bytes = new_bytes = 0;
  bool any_tied = false;
  // A field with several entries may be a single number to the plan, and something else on the ranks that have it.
  for (const Row& row : std::span(rows).subspan(plan.entries.size() != plan.fields.size() ? 0 : plan.numbers)) {
    if (row.slot == nullptr) continue;
    if (!row.form().is_value() && row.counts.holders != 0) throw_corrupt("a null has holders");
    any_tied |= row.form().category() == Category::tied;
    if (row.form().category() != Category::tensor) continue;
    const std::uint64_t more = std::min(row.form().extent * item_size(recipe_of(row).output), UINT64_MAX - bytes);
    bytes += more;
    if (!terms.in_place || row.counts.holders != ranks) new_bytes += more;
  }
  if (any_tied && !mismatch) find_tie_sources();
  any_adds_zero = false;
  for (std::size_t i = 0; terms.missing == Missing::zero && i < order.size(); ++i) {
    Row& row = rows[order[i]];
    any_adds_zero |= row.adds_zero = row.counts.holders - row.counts.skipped != terms.active_ranks;
  }
  is_uniform_part = is_uniform_part &&
                    all_rows([ranks](const Row& row) { return row.counts.holders == ranks || !row.form().is_value(); });
  is_all_storage =
      terms.in_place && !any_tied && plan.entries.size() == plan.fields.size() && all_rows([ranks](const Row& row) {
        return row.counts.contributors == ranks &&
               (row.form().category() != Category::number || row.given.tensor_dtypes != 0);
      });
}

void Outcome::find_tie_sources() {
  std::unordered_map<std::uint64_t, std::uint32_t> by_hash;
  for (const std::uint32_t field : order) by_hash.emplace(rows[field].slot->node->hash, field);
  for (const std::uint32_t field : order) {
    if (rows[field].form().category() != Category::tied) continue;
    const auto source = by_hash.find(rows[field].form().extent);
    if (source == by_hash.end()) throw_corrupt("a key is tied to one that no rank has");
    rows[field].source = source->second;
  }
}

TensorJob Outcome::job_of(std::uint32_t field) const {
  const Row& row = rows[field];
  const Recipe recipe = recipe_of(row);
  return {.field = field,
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
  const auto can_share = [&](std::uint32_t field) {
    const Row& row = rows[field];
    return !row.given.on_device && row.form().extent * item_size(row.form().dtype()) <= terms.packed_bytes &&
           (total.is_regular || (row.counts.contributors == total.ranks && row.counts.weighted == 0));
  };
  for (std::uint32_t field = plan.numbers; field < plan.tensors_end; ++field) {
    const Row& row = rows[field];
    if (row.slot == nullptr || row.counts.contributors == 0 || row.form().extent == 0) continue;
    TensorJob* last = !jobs.empty() ? &jobs.back() : nullptr;
    if (last != nullptr && last->field + last->fields == field && last->recipe.input == row.form().dtype() &&
        last->recipe.op == row.form().op() && can_share(field) && can_share(last->field)) {
      last->starts = &plan.starts[last->field - plan.numbers];
      last->count += row.form().extent;
      ++last->fields;
    } else {
      jobs.push_back(job_of(field));
    }
  }
}

std::optional<std::uint32_t> Outcome::find(const Path& path) const {
  constexpr std::size_t kScannedRows = 64;
  const auto hash_of = [this](std::uint32_t field) { return rows[field].slot->node->hash; };
  const std::uint64_t hash = path_hash(path.keys());
  std::span<const std::uint32_t> candidates = order;
  if (order.size() > kScannedRows) {
    const std::lock_guard lock(mutex_);
    if (by_hash_.empty()) std::ranges::sort(by_hash_ = order, {}, hash_of);
    const auto first = std::partition_point(by_hash_.begin(), by_hash_.end(),
                                            [&](std::uint32_t field) { return hash_of(field) < hash; });
    candidates = {first,
                  std::find_if(first, by_hash_.end(), [&](std::uint32_t field) { return hash_of(field) != hash; })};
  }
  for (const std::uint32_t field : candidates) {
    if (hash_of(field) == hash && rows[field].slot->node->path() == path) return field;
  }
  return std::nullopt;
}

}  // namespace dictcomm::detail
