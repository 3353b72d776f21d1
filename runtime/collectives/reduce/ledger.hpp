#pragma once
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include <dictcomm/results.hpp>

#include "runtime/collectives/reduce/key_table.hpp"

namespace dictcomm::detail {

/// What a Contributions knows. It names paths by the key table's nodes, and so copies no key.
class Ledger {
 public:
  struct Row {
    const KeyNode* node;
    int count;
    double weight;
  };

  const Row* find(const Path& path) const;
  /// Rows for the caller to fill.
  Row* make_rows(std::size_t count) {
    if (storage_.size() < count) storage_.resize(count);
    stamp = 0;
    return (rows = {storage_.data(), count}).data();
  }
  /// Takes up the last result's rows, if they have this stamp.
  bool reuse_rows(std::uint64_t wanted, std::size_t count) {
    if (std::exchange(stamp, 0) != wanted) return false;
    rows = {storage_.data(), count};
    return true;
  }

  std::shared_ptr<const KeyTable> table;  ///< keeps the nodes alive
  std::span<Row> rows;
  std::uint64_t stamp = 0;                                         ///< unless 0, the same stamp means the same rows
  std::vector<std::pair<const KeyNode*, int>> non_finite_sources;  ///< sorted

 private:
  friend class LedgerPool;
  std::vector<Row> storage_;
  mutable std::mutex mutex_;
  mutable std::vector<const Row*> by_hash_;  // built by the first look-up among many rows
};

/// Hands out ledgers, and uses the last one again if its result is gone.
class LedgerPool {
 public:
  /// An empty ledger, which `contributions` then reads.
  Ledger& attach(Contributions& contributions);

 private:
  std::shared_ptr<Ledger> last_;
};

}  // namespace dictcomm::detail
