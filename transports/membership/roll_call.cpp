#include "transports/membership/roll_call.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/rank_list.hpp"

namespace dictcomm::detail::control {
namespace {

constexpr std::size_t kMostFatesShown = 8;

}  // namespace

bool RollCall::add(const Death& death) {
  const auto [known, is_new] = deaths_.emplace(death.rank, death.fate);
  if (is_new) return true;
  if (!known->second.empty() || death.fate.empty()) return false;
  known->second = death.fate;
  return true;
}

void RollCall::hear(int neighbour, Roll roll) {
  const int distance = (neighbour - rank_ + size_) % size_;
  heard_[distance] = std::max(heard_[distance], roll.count);
  heard_[0] = std::max(heard_[0], distance + roll.count - size_);  // what it has counted beyond this rank
}

std::optional<Roll> RollCall::advance() {
  const int before = count_;
  const auto pass_the_dead = [this] {
    while (count_ < size_ && deaths_.contains((rank_ + count_) % size_)) ++count_;
  };
  count_ = std::max(count_, 1);
  pass_the_dead();
  for (const auto& [distance, count] : heard_) {
    if (distance <= count_) count_ = std::clamp(distance + count, count_, size_);
    pass_the_dead();
  }
  return count_ > before ? std::optional(Roll{count_}) : std::nullopt;
}

std::optional<int> RollCall::successor() const {
  for (int step = 1; step < size_; ++step) {
    if (const int rank = (rank_ + step) % size_; !deaths_.contains(rank)) return rank;
  }
  return std::nullopt;
}

Error RollCall::failure(const RankNames& names) const {
  std::string text;
  std::vector<int> ranks;
  for (const auto& [rank, fate] : deaths_) {
    if (ranks.size() < kMostFatesShown) {
      text += fmt::format("{}{} {}", ranks.empty() ? "" : "; ", names({rank}),
                          fate.empty() ? "has died, or its connection was lost" : fate);
    }
    ranks.push_back(rank);
  }
  if (ranks.size() > kMostFatesShown) text += "; also lost: " + rank_list(std::span(ranks).subspan(kMostFatesShown));
  return {Errc::peer_failed, text, ranks};
}

}  // namespace dictcomm::detail::control
