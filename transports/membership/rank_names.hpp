#pragma once
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/rank_list.hpp"

namespace dictcomm::detail {

/// How errors name the ranks of a group. Copies share one list.
class RankNames {
 public:
  /// Each rank's process, such as "node-b, pid 4711".
  explicit RankNames(std::vector<std::string> processes = {})
      : processes_(std::make_shared<const std::vector<std::string>>(std::move(processes))) {}

  int size() const { return static_cast<int>(processes_->size()); }
  /// "rank 2 (node-b, pid 4711)", or "ranks 2-4".
  std::string operator()(const std::vector<int>& ranks) const {
    return ranks.size() == 1 ? as(ranks[0], ranks[0]) : rank_list(ranks);
  }
  /// One of them, under its number in another group.
  std::string as(int rank, int number) const { return rank_list({&number, 1}) + " (" + (*processes_)[rank] + ")"; }
  /// For a group of these ranks, which numbers them from 0.
  RankNames of(std::span<const int> members) const {
    std::vector<std::string> processes;
    for (const int member : members) processes.push_back((*processes_)[member]);
    return RankNames(std::move(processes));
  }

 private:
  std::shared_ptr<const std::vector<std::string>> processes_;
};

}  // namespace dictcomm::detail
