#include "transports/membership/roll_call.hpp"

#include <algorithm>
#include <utility>

namespace dictcomm::detail::control {

int rank_of(int id, const std::vector<int>& members) {
  return static_cast<int>(std::ranges::lower_bound(members, id) - members.begin());
}

RollCall::RollCall(Epoch epoch, int id, std::vector<int> members)
    : epoch_(epoch), members_(std::move(members)), rank_(rank_of(id, members_)) {}

bool RollCall::is_present(int id) const { return std::ranges::binary_search(members_, id) && !losses_.contains(id); }

std::vector<int> RollCall::present() const {
  std::vector<int> ids = members_;
  std::erase_if(ids, [this](int id) { return losses_.contains(id); });
  return ids;
}

std::optional<int> RollCall::successor() const {
  for (int distance = 1; distance < size(); ++distance) {
    if (!losses_.contains(member_ahead(distance))) return member_ahead(distance);
  }
  return std::nullopt;
}

bool RollCall::add(const Loss& loss) {
  if (loss.id == members_[rank_] || !std::ranges::binary_search(members_, loss.id)) return false;
  const auto [entry, is_new] = losses_.emplace(loss.id, loss);
  Loss& known = entry->second;
  const bool is_new_proof = loss.is_proved && (is_new || !known.is_proved);
  const bool tells_more = loss.kind > known.kind || (known.fate.empty() && !loss.fate.empty());
  known.kind = std::max(known.kind, loss.kind);
  known.is_proved |= loss.is_proved;
  if (known.fate.empty()) known.fate = loss.fate;
  if (!is_new && !is_new_proof) return tells_more;
  proved_ += is_new_proof ? 1 : 0;
  count_ = 0;
  committed_ = UINT64_MAX;
  heard_.clear();
  return true;
}

void RollCall::hear(int neighbour, const Roll& roll) {
  if (roll.weight != weight() || !is_present(neighbour)) return;
  const int distance = (rank_of(neighbour, members_) - rank_ + size()) % size();
  heard_[distance] = std::max(heard_[distance], roll.count);
  heard_[0] = std::max(heard_[0], distance + roll.count - size());  // what it has counted beyond this rank
  committed_ = std::min(committed_, roll.committed);
}

bool RollCall::advance(Position committed) {
  const int before = count_;
  const auto pass_the_lost = [this] {
    while (count_ < size() && losses_.contains(member_ahead(count_))) ++count_;
  };
  committed_ = std::min(committed_, committed);
  count_ = std::max(count_, 1);
  pass_the_lost();
  for (const auto& [distance, count] : heard_) {
    if (distance <= count_) count_ = std::clamp(distance + count, count_, size());
    pass_the_lost();
  }
  return count_ > before;
}

std::optional<Roll> RollCall::answer() const {
  return count_ != 0 ? std::optional(Roll{epoch_, weight(), count_, committed_}) : std::nullopt;
}

bool RollCall::has_quorum() const { return 2 * (members_.size() - losses_.size()) > members_.size() - proved_; }

}  // namespace dictcomm::detail::control
