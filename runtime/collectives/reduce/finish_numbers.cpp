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
  for (std::uint32_t cell = column.begin; outcome.any_adds_zero && cell < column.end; ++cell) {
    if (outcome.rows[cell].adds_zero) reals[cell] = combine(column.op, reals[cell], 0.0);
  }
  if (column.op != Op::mean) return;
  if (total.is_regular) {
    column.kernels->finish(reals + column.begin, reals + column.begin, column.end - column.begin, total.weight);
  } else {
    for (std::size_t cell = column.begin; cell < column.end; ++cell) reals[cell] /= total.weights[cell];
  }
}

/// Returns whether none of the reals that are not finite is a result.
bool find_sources(const Outcome& outcome, std::span<double> reals, const Leaves& leaves, int rank, Findings& findings) {
  bool finite = true;
  for (std::uint32_t cell = 0; cell < reals.size(); ++cell) {
    const Outcome::Row& row = outcome.rows[cell];
    if (std::isfinite(reals[cell]) || row.slot == nullptr || row.counts.contributors == 0 || is_exact(row)) continue;
    finite = false;
    reals[cell] = narrow<double>(reals[cell]);
    const Leaf* own = leaves.at(cell);
    if (own != nullptr && leaves.contributes(*own) && !all_finite(own->form().dtype(), own->data(), 1))
      findings.non_finite_sources.emplace(cell, rank);
  }
  return finite;
}

void write_number(const Outcome& outcome, const Partial& total, std::uint32_t cell, const Target& target,
                  Findings& findings) {
  const Outcome::Row& row = outcome.rows[cell];
  const Op op = row.form().op();
  if (!is_exact(row)) return write_total({false, {0, total.reals[cell]}}, target.dtype, target.elements);
  Int128 exact = op >= Op::any ? Int128{total.reals[cell] != 0} : total.exacts[total.plan->cells[cell].exact];
  if (row.adds_zero && op < Op::any) exact = combine(op, exact, Int128{0});
  if (op == Op::mean)
    return write_total({false, {0, divide(exact, total.weight_of(cell))}}, target.dtype, target.elements);
  // In place, all ranks check against every rank's dtype, so that they fail together.
  const std::uint32_t must_fit =
      1U << static_cast<int>(result_dtype(op, row.dtypes)) | (outcome.terms.in_place ? row.tensor_dtypes : 0);
  if (fits_all(must_fit, exact)) {
    write_total({true, {exact, 0}}, target.dtype, target.elements);
  } else {
    findings.overflows.insert(cell);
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
  for (std::uint32_t cell = 0; cell < count; ++cell) {
    const Target& target = targets[cell];
    if (target.is_real) [[likely]] {
      std::memcpy(target.elements, &reals[cell], sizeof(double));
    } else if (target.elements != nullptr) {
      write_number(outcome, total, cell, target, findings);
    }
  }
  return finite;
}

}  // namespace dictcomm::detail
