#include "runtime/collectives/reduce/finish_numbers.hpp"

#include <cmath>

namespace dictcomm::detail {
namespace {

bool fits_all(std::uint32_t dtypes, Int128 value) {
  for (; dtypes != 0; dtypes &= dtypes - 1) {
    if (!fits(static_cast<DType>(std::countr_zero(dtypes)), value)) return false;
  }
  return true;
}

void finish_column(const Outcome& outcome, const Partial& total, const Plan::Column& column, double* reals) {
  for (std::uint32_t field = column.begin; outcome.any_adds_zero && field < column.end; ++field) {
    if (outcome.rows[field].adds_zero) reals[field] = combine(column.op, reals[field], 0.0);
  }
  if (column.op != Op::mean) return;
  if (total.is_regular) {
    column.kernels->finish(reals + column.begin, reals + column.begin, column.end - column.begin, total.weight);
  } else {
    for (std::size_t field = column.begin; field < column.end; ++field) reals[field] /= total.weights[field];
  }
}

/// Returns whether none of the reals that are not finite is a result.
bool find_sources(const Outcome& outcome, std::span<double> reals, const Leaves& leaves, int rank, Findings& findings) {
  bool finite = true;
  for (std::uint32_t field = 0; field < reals.size(); ++field) {
    const Outcome::Row& row = outcome.rows[field];
    if (std::isfinite(reals[field]) || row.slot == nullptr || row.counts.contributors == 0 || is_exact(row)) continue;
    finite = false;
    reals[field] = narrow<double>(reals[field]);
    const Leaf* own = leaves.at(field);
    if (own != nullptr && leaves.contributes(*own) && !all_finite(own->form().dtype(), own->data(), 1))
      findings.non_finite_sources.emplace(field, rank);
  }
  return finite;
}

[[gnu::noinline]] void write_number(const Outcome& outcome, const Partial& total, std::uint32_t field,
                                    const Target& target, Findings& findings) {
  const Outcome::Row& row = outcome.rows[field];
  const Op op = row.form().op();
  if (!is_exact(row)) return write_total({false, {0, total.reals[field]}}, target.dtype, target.elements);
  Int128 exact = is_logical(op) ? Int128{total.reals[field] != 0} : total.exacts[total.plan->fields[field].exact];
  if (row.adds_zero && !is_logical(op)) exact = combine(op, exact, Int128{0});
  if (op == Op::mean)
    return write_total({false, {0, divide(exact, total.weight_of(field))}}, target.dtype, target.elements);
  // In place, all ranks check against every rank's dtype, so that they fail together.
  const std::uint32_t must_fit = 1U << static_cast<int>(result_dtype(op, row.given.dtypes)) |
                                 (outcome.terms.in_place ? row.given.tensor_dtypes : 0);
  if (fits_all(must_fit, exact)) {
    write_total({true, {exact, 0}}, target.dtype, target.elements);
  } else {
    findings.overflows.insert(field);
  }
}

}  // namespace

bool finish_numbers(const Outcome& outcome, Partial& total, std::span<const Target> targets, const Leaves& leaves,
                    int rank, Findings& findings) {
  const Plan& plan = *total.plan;
  const std::uint32_t count = plan.numbers;
  if (count == 0) return true;
  double* const reals = total.own_numbers();
  for (const Plan::Column& column : plan.columns) finish_column(outcome, total, column, reals);
  const bool finite = plan.columns[0].kernels->all_finite(reals, count) ||
                      find_sources(outcome, {reals, count}, leaves, rank, findings);
#pragma GCC unroll 4
  for (std::size_t field = 0; field < count; ++field) {
    const Target& target = targets[field];
    if (target.real_bytes == sizeof(double)) [[likely]] {
      std::memcpy(target.elements, &reals[field], sizeof(double));
    } else if (target.real_bytes == sizeof(float)) {
      const auto real = narrow<float>(reals[field]);
      std::memcpy(target.elements, &real, sizeof real);
    } else if (target.elements != nullptr) {
      write_number(outcome, total, static_cast<std::uint32_t>(field), target, findings);
    }
  }
  return finite;
}

}  // namespace dictcomm::detail
