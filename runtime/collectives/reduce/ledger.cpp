#include "runtime/collectives/reduce/ledger.hpp"

#include <algorithm>

namespace dictcomm {
namespace detail {

Ledger& LedgerPool::attach(Contributions& contributions) {
  if (last_.use_count() != 1) last_ = std::make_shared<Ledger>();
  contributions.ledger_ = last_;  // which also orders what follows after another thread's letting go

  last_->rows = {};
  last_->non_finite_sources.clear();
  last_->by_hash_.clear();
  return *last_;
}

const Ledger::Row* Ledger::find(const Path& path) const {
  constexpr std::size_t kScannedRows = 64;
  const std::uint64_t hash = path_hash(path.keys());
  const auto matches = [&](const Row& row) { return row.node->hash == hash && row.node->path() == path; };
  if (rows.size() <= kScannedRows) {
    const auto row = std::find_if(rows.begin(), rows.end(), matches);
    return row != rows.end() ? &*row : nullptr;
  }
  const std::lock_guard lock(mutex_);
  if (by_hash_.empty()) {
    for (const Row& row : rows) by_hash_.push_back(&row);
    std::sort(by_hash_.begin(), by_hash_.end(),
              [](const Row* a, const Row* b) { return a->node->hash < b->node->hash; });
  }
  auto row =
      std::partition_point(by_hash_.begin(), by_hash_.end(), [hash](const Row* r) { return r->node->hash < hash; });
  for (; row != by_hash_.end() && (*row)->node->hash == hash; ++row) {
    if (matches(**row)) return *row;
  }
  return nullptr;
}

}  // namespace detail

int Contributions::count(const Path& path) const {
  const auto* row = ledger_ ? ledger_->find(path) : nullptr;
  return row != nullptr ? row->count : 0;
}

double Contributions::weight(const Path& path) const {
  const auto* row = ledger_ ? ledger_->find(path) : nullptr;
  return row != nullptr ? row->weight : 0;
}

std::vector<int> Contributions::non_finite_ranks(const Path& path) const {
  std::vector<int> ranks;
  const auto* row = ledger_ ? ledger_->find(path) : nullptr;
  if (row == nullptr) return ranks;
  const auto& sources = ledger_->non_finite_sources;
  auto source = std::lower_bound(sources.begin(), sources.end(), std::pair(row->node, 0));
  for (; source != sources.end() && source->first == row->node; ++source) ranks.push_back(source->second);
  return ranks;
}

}  // namespace dictcomm
