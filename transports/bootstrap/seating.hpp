// The shape of the rendezvous's tree. Nothing here does I/O.
#pragma once
#include <cstdint>
#include <deque>
#include <map>

#include "transports/bootstrap/contact.hpp"

namespace dictcomm::detail::rendezvous {

/// The most children of a rank on its own host, and the most on others. A world of no more than these and rank 0 is a
/// star, in which no other rank listens.
inline constexpr int kMostChildren = 8;

/// Gives each rank a parent among those that came before it. The first of each host hangs in a tree of such, and the
/// others in a tree below it. So what rank 0 says enters each host once.
class Seating {
 public:
  struct Parent {
    int rank = 0;
    Contact contact{};  ///< with the addresses that the child can use; none for rank 0
  };

  /// `host` is rank 0's.
  explicit Seating(std::uint64_t host) : firsts_(1), by_host_{{host, Seats(1)}} {}

  Parent seat(int rank, std::uint64_t host, const Contact& contact);

 private:
  struct Seat {
    Parent parent{};
    int children = 0;
  };
  using Seats = std::deque<Seat>;  // those with room, oldest first

  Seats firsts_;
  std::map<std::uint64_t, Seats> by_host_;
};

}  // namespace dictcomm::detail::rendezvous
