#include "transports/bootstrap/seating.hpp"

namespace dictcomm::detail::rendezvous {

Seating::Parent Seating::seat(int rank, std::uint64_t host, const Contact& contact) {
  Seats& local = by_host_[host];
  const bool is_first = local.empty();
  Parent parent;
  if (Seats& seats = is_first ? firsts_ : local; !seats.empty()) {
    parent = seats.front().parent;
    if (++seats.front().children == kMostChildren) seats.pop_front();
  }
  const auto offer = [&](Seats& seats, bool is_local) {
    Contact usable{contact.secret, contact.addresses_for(is_local)};
    if (!usable.addresses.empty()) seats.push_back({{rank, std::move(usable)}});
  };
  offer(local, true);
  if (is_first) offer(firsts_, false);
  return parent;
}

}  // namespace dictcomm::detail::rendezvous
