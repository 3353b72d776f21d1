#include "transports/membership/view.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "transports/membership/roll_call.hpp"

namespace dictcomm::detail::control {

View::View(Epoch its_epoch, int id, std::vector<int> its_members)
    : epoch(its_epoch), members(std::move(its_members)), rank(rank_of(id, members)) {}

bool View::add(const Status& status, Time now) {
  const auto known = answers.find(status.rank);
  if (status.rank >= size() || (known != answers.end() && known->second.status.serial >= status.serial)) return false;
  answers[status.rank] = {status, now};
  return true;
}

bool View::add(const Withdrawal& withdrawal) {
  return withdrawal.call < std::exchange(withdrawn, std::min(withdrawn, withdrawal.call));
}

bool View::add(const Wait& wait) {
  const auto known = waits.find(wait.rank);
  if (std::max(wait.rank, wait.peer) >= size() || (known != waits.end() && known->second.serial >= wait.serial))
    return false;
  waits[wait.rank] = wait;
  return true;
}

bool View::add(const Address& address) {
  return address.rank < size() && addresses.emplace(address.rank, address).second;
}

bool View::passes_on(const Address& address, int neighbour) const {
  if (!std::ranges::binary_search(members, neighbour)) return false;
  const int way = (address.rank - rank + size()) % size();
  const int step = (rank - rank_of(neighbour, members) + size()) % size();
  return std::has_single_bit(static_cast<unsigned>(step)) && step > way && way + step < size();
}

bool View::set_commit(Position position) {
  Position last = commit.load(std::memory_order_relaxed) & ~kSealed;
  return commit.compare_exchange_strong(last, position);
}

}  // namespace dictcomm::detail::control
