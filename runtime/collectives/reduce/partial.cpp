#include "runtime/collectives/reduce/partial.hpp"

#include <algorithm>
#include <limits>

#include "base/copy.hpp"

#include "runtime/collectives/reduce/tensor_job.hpp"

namespace dictcomm::detail {
namespace {

// The header's flags for the sections that follow it.
constexpr std::uint32_t kHasPresent = 256;
constexpr std::uint32_t kHasSkipped = 512;
constexpr std::uint32_t kHasCounts = 1024;
constexpr std::uint32_t kHasWeights = 2048;
constexpr std::uint32_t kSections = kHasPresent | kHasSkipped | kHasCounts | kHasWeights;

constexpr double kInherited = -1;

std::size_t words_for(std::size_t bits) { return (bits + 63) / 64; }
bool has_bit(const std::uint64_t* bitmap, std::size_t bit) { return (bitmap[bit / 64] >> bit % 64 & 1) != 0; }

/// Visits those of the first `count` bits that are set. With no bitmap, all are.
template <class Visit>
void for_each_bit(const std::uint64_t* bitmap, std::size_t count, Visit visit) {
  for (std::size_t first = 0; first < count; first += 64) {
    const std::uint64_t wanted = count - first < 64 ? (std::uint64_t{1} << (count - first)) - 1 : UINT64_MAX;
    for (std::uint64_t bits = bitmap != nullptr ? bitmap[first / 64] & wanted : wanted; bits != 0; bits &= bits - 1)
      visit(first + std::countr_zero(bits));
  }
}

/// Room for a section, to be filled before the next is added.
template <class T>
inline T* add(ByteWriter& out, std::size_t count) {
  if (count != 0) out.align(alignof(T));
  return reinterpret_cast<T*>(out.extend(count * sizeof(T)));
}

template <class T>
inline const T* take(ByteReader& reader, std::size_t count) {
  if (count != 0) reader.align(alignof(T));
  return reinterpret_cast<const T*>(reader.take(count * sizeof(T)).data());
}

std::byte* add_elements(ByteWriter& out, const Plan& plan) {
  if (plan.element_bytes != 0) out.align(kElementAlignment);
  return out.extend(plan.element_bytes);
}

inline void add_header(ByteWriter& out, const Plan& plan, std::uint32_t ranks, std::uint32_t flags, double weight) {
  const auto spelled = static_cast<std::uint32_t>(plan.number == 0 ? plan.slots.size() : 0);
  out.put(Partial::Header{plan.number, spelled, ranks, flags, weight});
  if (spelled != 0) std::ranges::transform(plan.slots, add<std::uint32_t>(out, spelled), &Slot::id);
}

template <class Has>
void add_bitmap(ByteWriter& out, const Plan& plan, const Leaves& leaves, Has has) {
  const std::size_t words = words_for(plan.entries.size());
  std::uint64_t* bitmap = add<std::uint64_t>(out, words);
  // The entries ascend, so a word is finished in a register.
  for (std::size_t word = 0, i = 0; word < words; ++word) {
    std::uint64_t bits = 0;
    for (; i < leaves.all.size() && leaves.entries[i] / 64 == word; ++i)
      bits |= std::uint64_t{has(leaves.all[i])} << leaves.entries[i] % 64;
    bitmap[word] = bits;
  }
}

/// What combines with any number to give that very number, and so stands for a rank that gives none.
void fill_identities(const Plan& plan, double* reals, Int128* exacts) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr Int128 kBeyond = Int128{1} << 64;
  constexpr double kReals[] = {-0.0, -0.0, kInfinity, -kInfinity, 1, 0, 1, 0, 0, 0};  // by Op
  constexpr Int128 kExacts[] = {0, 0, kBeyond, -kBeyond, 1, 0, 1, -1, 0, 0};
  for (const Plan::Column& column : plan.columns)
    std::fill(reals + column.begin, reals + column.end, kReals[static_cast<int>(column.op)]);
  for (const std::uint32_t field : plan.exacts) *exacts++ = kExacts[plan.fields[field].slot->form.head.op_code];
}

inline void pack_number(const Plan& plan, const Leaf& leaf, std::uint32_t field, double* reals, Int128* exacts) {
  const Form& form = leaf.form();
  if (form.dtype() == DType::f32 && form.op() < Op::any) {
    float real = 0;
    std::memcpy(&real, leaf.elements, sizeof real);
    reals[field] = real;
    return;
  }
  const Scalar number = form.is_tensor() || form.dtype() != DType::i64
                            ? read_scalar(form.dtype(), leaf.data())
                            : Scalar{leaf.bits, static_cast<double>(leaf.bits)};
  reals[field] = !is_logical(form.op()) ? number.real : number.real != 0 ? 1 : 0;
  if (is_integral(form.dtype()) && !is_logical(form.op())) exacts[plan.fields[field].exact] = number.exact;
}

/// With `all_count`, no leaf is skipped or weightless.
inline void pack_numbers(const Plan& plan, const Leaves& leaves, bool all_count, double* reals, Int128* exacts) {
  const std::uint32_t* field = leaves.fields.data();
  const std::uint32_t numbers = plan.numbers;
  if (!all_count) {
    for (const Leaf& leaf : leaves.all) {
      if (*field++ < numbers && leaves.contributes(leaf)) pack_number(plan, leaf, field[-1], reals, exacts);
    }
    return;
  }
  const std::span<const Leaf> all = leaves.all;
  const std::size_t leading = leaves.leading_reals;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < leading; ++i) reals[field[i]] = std::bit_cast<double>(all[i].bits);
  for (std::size_t i = leading; i < all.size(); ++i) {
    if (all[i].is_real) {
      reals[field[i]] = std::bit_cast<double>(all[i].bits);
    } else if (field[i] < numbers && all[i].form().has_elements()) {
      pack_number(plan, all[i], field[i], reals, exacts);
    }
  }
}

/// An absent number stays the identity, whatever its weight.
inline void weigh_means(const Plan& plan, const double* weights, double weight, double* reals) {
  for (const Plan::Column& column : plan.columns) {
    for (std::size_t field = column.begin, end = column.op == Op::mean ? column.end : 0; field < end; ++field)
      reals[field] *= weights != nullptr ? weights[field] : weight;
  }
}

void pack_elements(const Plan& plan, const Leaves& leaves, bool is_whole, std::byte* elements) {
  // Each byte is written, so that none of an earlier message goes out again.
  if (!is_whole) std::memset(elements, 0, plan.element_bytes);
  for (std::uint32_t field = plan.numbers; field < plan.tensors_end; ++field) {
    const Leaf* leaf = leaves.at(field);
    if (!is_whole && (leaf == nullptr || !leaves.contributes(*leaf))) continue;
    const Form& form = leaf->form();
    std::byte* const to = elements + plan.fields[field].offset;
    const std::size_t size = plan.is_wide ? plan.element_size(field) : form.extent * item_size(form.dtype());
    if (plan.is_wide) {
      eager_kernels(form.dtype(), form.op())
          .widen(leaf->elements, to, form.extent, form.op() == Op::mean ? leaves.weights[leaf->weight] : 1);
    } else if (size != 0) {
      copy_bytes(to, static_cast<const std::byte*>(leaf->elements), size);
    }
    if (field + 1 < plan.tensors_end) std::fill(to + size, elements + plan.fields[field + 1].offset, std::byte{});
  }
}

/// Whether `ranks` integers of `bits` bits can combine to `total`. Adding two such totals cannot overflow.
bool is_reachable(Int128 total, std::uint32_t ranks, int bits) {
  const Int128 bound = Int128{ranks} << bits;
  return -bound <= total && total <= bound;
}

template <class Total>
void check_totals(const void* totals, std::size_t count, std::uint32_t ranks) {
  for (const Total total : std::span(static_cast<const Total*>(totals), count)) {
    if (!is_reachable(total, ranks, 4 * sizeof(Total)))
      throw_corrupt("a message holds a total that no ranks could have given");
  }
}

}  // namespace

void Partial::pack(const Plan& plan, const Leaves& leaves, std::uint32_t flags, bool absent_is_zero, ByteWriter& out) {
  const double weight = leaves.weights[0];
  const std::span<const Leaf> all = leaves.all;
  const std::uint32_t* const fields = leaves.fields.data();
  flags |= (all.size() != plan.entries.size() ? kHasPresent : 0) | (leaves.any_skipped ? kHasSkipped : 0) |
           (leaves.weights.size() > 1 ? kHasWeights : 0) | (weight != 1 ? kWeighted : 0);
  add_header(out, plan, 1, flags, weight);
  if ((flags & kHasPresent) != 0) add_bitmap(out, plan, leaves, [](const Leaf& /*leaf*/) { return true; });
  if ((flags & kHasSkipped) != 0) add_bitmap(out, plan, leaves, [](const Leaf& leaf) { return leaf.is_skipped; });
  std::size_t weights_at = 0;
  if ((flags & kHasWeights) != 0) {
    auto* weights = add<double>(out, plan.fields.size());
    weights_at = out.size() - plan.fields.size() * sizeof(double);
    std::fill_n(weights, plan.fields.size(), absent_is_zero ? kInherited : 0);
    for (std::size_t i = 0; i < all.size(); ++i) weights[fields[i]] = leaves.weights[all[i].weight];
    if (absent_is_zero) plan.inherit(weights, weight);
  }

  const bool all_count = !leaves.any_skipped && std::ranges::find(leaves.weights, 0) == leaves.weights.end();
  const bool is_whole = all_count && (flags & kHasPresent) == 0;
  if (plan.numbers != 0) {
    const std::size_t start = out.size() + (-out.size() % sizeof(double));
    add<double>(out, plan.numbers);
    auto* const exacts = add<Int128>(out, plan.exacts.size());
    auto* const reals = reinterpret_cast<double*>(out.data() + start);
    if (!is_whole) fill_identities(plan, reals, exacts);
    pack_numbers(plan, leaves, all_count, reals, exacts);
    const auto* weights = weights_at != 0 ? reinterpret_cast<double*>(out.data() + weights_at) : nullptr;
    if (weights != nullptr || weight != 1) weigh_means(plan, weights, weight, reals);
  }
  if ((flags & kRendezvous) == 0 && plan.element_bytes != 0)
    pack_elements(plan, leaves, is_whole, add_elements(out, plan));
}

void Partial::read(ByteView message, PlanCache& plans, bool absent_is_zero) {
  ByteReader reader(message);
  const auto header = reader.get<Header>();
  if (header.plan != 0) {
    plan = &plans.at(header.plan);
  } else {
    const std::span ids(take<std::uint32_t>(reader, header.slots), header.slots);
    Slots slots(ids.size());
    std::ranges::transform(ids, slots.begin(), [&plans](std::uint32_t id) { return &plans.table().slot(id); });
    plan = &plans.find_or_draft(slots);
  }
  ranks = header.ranks;
  flags = header.flags & ~kSections;
  weight = header.weight;
  absent_is_zero_ = absent_is_zero;
  is_regular = (header.flags & kSections) == 0 && weight != 0;
  is_expanded_ = false;
  const bool has_counts = (header.flags & kHasCounts) != 0;
  if (ranks == 0 || ranks > INT32_MAX || (ranks == 1 ? has_counts : !is_regular && !has_counts))
    throw_corrupt("a message does not speak for its ranks");

  const std::size_t entry_count = plan->entries.size();
  const std::size_t field_count = plan->fields.size();
  if (has_counts) {
    const auto copy = [&reader]<class T>(std::vector<T>& column, std::size_t count) {
      const T* given = take<T>(reader, count);
      column.assign(given, given + count);
    };
    copy(firsts, entry_count);
    copy(counts, field_count);
    copy(weights, field_count);
    is_expanded_ = true;
    check_block();
  } else if (!is_regular) {
    const auto bitmap = [&](std::uint32_t section) {
      return (header.flags & section) != 0 ? take<std::uint64_t>(reader, words_for(entry_count)) : nullptr;
    };
    const std::uint64_t* present = bitmap(kHasPresent);
    const std::uint64_t* skipped = bitmap(kHasSkipped);
    expand(present, skipped, (header.flags & kHasWeights) != 0 ? take<double>(reader, field_count) : nullptr);
  }
  reals = take<double>(reader, plan->numbers);
  exacts = take<Int128>(reader, plan->exacts.size());
  check_totals<Int128>(exacts, plan->exacts.size(), ranks);
  if (!is_eager() || plan->element_bytes == 0) return;
  reader.align(kElementAlignment);
  elements = reader.take(plan->element_bytes).data();
  for (std::uint32_t field = plan->numbers; plan->is_wide && field < plan->tensors_end; ++field) {
    const Form& form = plan->fields[field].slot->form;
    const Wide wide = recipe_for(form.dtype(), form.op(), false, false).wide;
    if (wide == Wide::i64) check_totals<std::int64_t>(elements + plan->fields[field].offset, form.extent, ranks);
    if (wide == Wide::i128) check_totals<Int128>(elements + plan->fields[field].offset, form.extent, ranks);
  }
}

void Partial::check_block() const {
  const auto is_possible = [this](const Counts& of) {
    return of.holders <= ranks && std::uint64_t{of.contributors} + of.skipped <= of.holders;
  };
  if (!std::ranges::all_of(counts, is_possible) ||
      !std::ranges::all_of(firsts, [this](std::uint32_t first) { return first < ranks || first == Plan::kNone; }))
    throw_corrupt("a message holds counts that no ranks could have given");
}

void Partial::expand(const std::uint64_t* present, const std::uint64_t* skipped, const double* given_weights) {
  is_expanded_ = true;
  const std::size_t field_count = plan->fields.size();
  firsts.resize(plan->entries.size());
  counts.resize(field_count);
  weights.resize(field_count);
  std::ranges::fill(std::as_writable_bytes(std::span(firsts)), std::byte{0xff});  // Plan::kNone
  std::ranges::fill(std::as_writable_bytes(std::span(counts)), std::byte{});
  if (absent_is_zero_ && given_weights != nullptr) {
    std::copy_n(given_weights, field_count, weights.begin());
  } else {
    std::ranges::fill(weights, absent_is_zero_ ? weight : 0);
  }
  const auto counts_for = [this](bool is_mean, double own, bool is_skipped) {
    const bool counts_too = !is_skipped && !(is_mean && own == 0);
    const bool is_weighted = is_mean && (ranks == 1 ? own != 1 : (flags & kWeighted) != 0);
    return Counts{ranks, counts_too ? ranks : 0, is_skipped, counts_too && is_weighted};
  };
  const Counts usual[] = {counts_for(false, weight, false), counts_for(true, weight, false)};
  const bool is_usual = skipped == nullptr && given_weights == nullptr && weight != 0;
  for_each_bit(present, firsts.size(),
               [&, entries = plan->entries.data(), first = firsts.data(), count = counts.data(),
                weight_of = weights.data(), shared = weight](std::size_t i) {
                 const Plan::Entry& entry = entries[i];
                 first[i] = 0;
                 if (!entry.is_value) return;
                 if (is_usual) [[likely]] {
                   count[entry.field] = usual[entry.is_mean];
                   weight_of[entry.field] = shared;
                   return;
                 }
                 const double own = given_weights != nullptr ? given_weights[entry.field] : shared;
                 count[entry.field] = counts_for(entry.is_mean, own, skipped != nullptr && has_bit(skipped, i));
                 if (count[entry.field].contributors != 0) weight_of[entry.field] = own;
               });
}

void Partial::write(ByteWriter& out) const {
  add_header(out, *plan, ranks, flags | (is_regular ? 0 : kHasCounts), weight);
  const auto copy = [&out]<class T>(const T* column, std::size_t count) {
    std::copy_n(column, count, add<T>(out, count));
  };
  if (!is_regular) {
    copy(firsts.data(), firsts.size());
    copy(counts.data(), counts.size());
    copy(weights.data(), weights.size());
  }
  copy(reals, plan->numbers);
  copy(exacts, plan->exacts.size());
  if (is_eager()) std::copy_n(elements, plan->element_bytes, add_elements(out, *plan));
}

void Partial::merge(Partial& left, Partial& right) {
  plan = left.plan;
  if (std::uint64_t{left.ranks} + right.ranks > INT32_MAX) throw_corrupt("a message does not speak for its ranks");
  ranks = left.ranks + right.ranks;
  flags = left.flags | right.flags | (plan->has_conflict ? kRendezvous : 0);
  weight = left.weight + right.weight;
  absent_is_zero_ = left.absent_is_zero_;
  is_regular = left.is_regular && right.is_regular;
  is_expanded_ = !is_regular;
  if (!is_regular) {
    left.expand();
    right.expand();
    const auto zip = []<class T>(std::vector<T>& out, const std::vector<T>& a, const std::vector<T>& b, auto combine) {
      out.resize(a.size());
      std::transform(a.begin(), a.end(), b.begin(), out.begin(), combine);
    };
    zip(firsts, left.firsts, right.firsts, [before = left.ranks](std::uint32_t a, std::uint32_t b) {
      return a != Plan::kNone || b == Plan::kNone ? a : before + b;
    });
    zip(counts, left.counts, right.counts, [](const Counts& a, const Counts& b) {
      return Counts{a.holders + b.holders, a.contributors + b.contributors, a.skipped + b.skipped,
                    a.weighted + b.weighted};
    });
    zip(weights, left.weights, right.weights, std::plus());
  }
  own_reals_.resize(plan->numbers);
  for (const Plan::Column& column : plan->columns) {
    column.kernels->combine(left.reals + column.begin, right.reals + column.begin, &own_reals_[column.begin],
                            column.end - column.begin);
  }
  own_exacts_.resize(plan->exacts.size());
  for (std::size_t i = 0; i < own_exacts_.size(); ++i)
    own_exacts_[i] = combine(plan->fields[plan->exacts[i]].slot->form.op(), left.exacts[i], right.exacts[i]);
  reals = own_reals_.data();
  exacts = own_exacts_.data();
  if (plan->is_wide && is_eager()) merge_elements(left, right);
}

void Partial::merge_elements(const Partial& left, const Partial& right) {
  own_elements_.assign(plan->element_bytes, {});
  elements = own_elements_.data();
  for (std::uint32_t field = plan->numbers; field < plan->tensors_end; ++field) {
    const Form& form = plan->fields[field].slot->form;
    const std::size_t at = plan->fields[field].offset;
    if (form.extent == 0) continue;
    if (left.contributes(field) && right.contributes(field)) {
      eager_kernels(form.dtype(), form.op())
          .combine(left.elements + at, right.elements + at, &own_elements_[at], form.extent);
    } else {
      std::memcpy(&own_elements_[at], (left.contributes(field) ? left : right).elements + at,
                  plan->element_size(field));
    }
  }
}

void Partial::move_to(Plan& other) {
  expand();
  if (other.has_conflict) flags |= kRendezvous;
  std::vector<std::uint32_t> new_firsts(other.entries.size(), Plan::kNone);
  std::vector<Counts> new_counts(other.fields.size());
  std::vector<double> new_weights(other.fields.size(), absent_is_zero_ ? kInherited : 0);
  own_reals_.resize(other.numbers);
  own_exacts_.resize(other.exacts.size());
  fill_identities(other, own_reals_.data(), own_exacts_.data());
  own_elements_.assign(is_eager() ? other.element_bytes : 0, {});
  for (std::size_t i = 0; i < firsts.size(); ++i) {
    if (firsts[i] == Plan::kNone) continue;
    const std::uint32_t entry = plan->slots[i]->entry;
    const std::uint32_t from = plan->entries[i].field;
    const std::uint32_t to = other.entries[entry].field;
    new_firsts[entry] = firsts[i];
    new_weights[to] = weights[from];
    if (!plan->entries[i].is_value) continue;
    new_counts[to] = counts[from];
    if (other.has_conflict || plan->has_conflict) continue;
    if (to < other.numbers) {
      own_reals_[to] = reals[from];
      if (other.fields[to].exact != Plan::kNone && plan->fields[from].exact != Plan::kNone)
        own_exacts_[other.fields[to].exact] = exacts[plan->fields[from].exact];
    } else if (to < other.tensors_end && !own_elements_.empty()) {
      std::copy_n(elements + plan->fields[from].offset, other.element_size(to),
                  own_elements_.data() + other.fields[to].offset);
    }
  }
  if (absent_is_zero_) other.inherit(new_weights.data(), weight);
  plan = &other;
  flags |= kUnited;
  is_regular = false;
  firsts = std::move(new_firsts);
  counts = std::move(new_counts);
  weights = std::move(new_weights);
  reals = own_reals_.data();
  exacts = own_exacts_.data();
  elements = own_elements_.data();
}

double* Partial::own_numbers() {
  if (reals != own_reals_.data()) {
    own_reals_.assign(reals, reals + plan->numbers);
    own_exacts_.assign(exacts, exacts + plan->exacts.size());
    reals = own_reals_.data();
    exacts = own_exacts_.data();
  }
  return own_reals_.data();
}

}  // namespace dictcomm::detail
