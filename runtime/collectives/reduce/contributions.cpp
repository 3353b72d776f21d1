#include "runtime/collectives/reduce/contributions.hpp"

namespace dictcomm {
namespace {

/// The field that was reduced for a path.
std::optional<std::uint32_t> source_of(const detail::ContributionTable* table, const Path& path) {
  const auto field = table != nullptr ? table->outcome->find(path) : std::nullopt;
  return field ? std::optional(table->outcome->rows[*field].source) : std::nullopt;
}

}  // namespace

int Contributions::count(const Path& path) const {
  const auto field = source_of(table_.get(), path);
  return field ? static_cast<int>(table_->outcome->rows[*field].counts.contributors) : 0;
}

double Contributions::weight(const Path& path) const {
  const auto field = source_of(table_.get(), path);
  if (!field) return 0;
  const detail::Outcome::Row& row = table_->outcome->rows[*field];
  if (row.form().op() != Op::mean || row.counts.contributors == 0) return row.counts.contributors;
  return table_->weights.empty() ? table_->weight : table_->weights[*field];
}

std::vector<int> Contributions::non_finite_ranks(const Path& path) const {
  std::vector<int> ranks;
  const auto field = source_of(table_.get(), path);
  if (!field) return ranks;
  const auto& sources = table_->findings.non_finite_sources;
  for (auto source = sources.lower_bound({*field, 0}); source != sources.end() && source->first == *field; ++source)
    ranks.push_back(source->second);
  return ranks;
}

}  // namespace dictcomm
