#include "runtime/collectives/reduce/contributions.hpp"

namespace dictcomm {
namespace {

/// The cell that was reduced for a path.
std::optional<std::uint32_t> source_of(const detail::ContributionTable* table, const Path& path) {
  const auto cell = table != nullptr ? table->outcome->find(path) : std::nullopt;
  return cell ? std::optional(table->outcome->rows[*cell].source) : std::nullopt;
}

}  // namespace

int Contributions::count(const Path& path) const {
  const auto cell = source_of(table_.get(), path);
  return cell ? static_cast<int>(table_->outcome->rows[*cell].counts.contributors) : 0;
}

double Contributions::weight(const Path& path) const {
  const auto cell = source_of(table_.get(), path);
  if (!cell) return 0;
  const detail::Outcome::Row& row = table_->outcome->rows[*cell];
  if (row.form().op() != Op::mean || row.counts.contributors == 0) return row.counts.contributors;
  return table_->weights.empty() ? table_->weight : table_->weights[*cell];
}

std::vector<int> Contributions::non_finite_ranks(const Path& path) const {
  std::vector<int> ranks;
  const auto cell = source_of(table_.get(), path);
  if (!cell) return ranks;
  const auto& sources = table_->findings.non_finite_sources;
  for (auto source = sources.lower_bound({*cell, 0}); source != sources.end() && source->first == *cell; ++source)
    ranks.push_back(source->second);
  return ranks;
}

}  // namespace dictcomm
