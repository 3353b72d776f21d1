#pragma once
#include <atomic>
#include <map>
#include <optional>
#include <vector>

#include "base/clock.hpp"
#include "transports/membership/messages.hpp"

namespace dictcomm::detail::control {

/// One list of members, and what they have said of the calls that they make together. Nothing here does I/O.
struct View {
  struct Answer {
    Status status;
    Time time;
  };

  View(Epoch its_epoch, int id, std::vector<int> its_members);

  int size() const { return static_cast<int>(members.size()); }
  /// The last call that the notices allow.
  Position last_possible() const { return notices.empty() ? UINT64_MAX : notices.back().completed; }

  // Each tells whether that was news, to be passed on.
  bool add(const Status& status, Time now);
  bool add(const Withdrawal& withdrawal);
  bool add(const Wait& wait);
  bool add(const Address& address);
  /// Whether this rank is the one that gives that address to the neighbour. Each travels down a binomial tree of its
  /// own, so that a rank gets it once.
  bool passes_on(const Address& address, int neighbour) const;

  /// The commit that the program is in or has last passed, until the control thread seals that. False after it.
  bool set_commit(Position position);
  Position seal() { return commit.fetch_or(kSealed) & ~kSealed; }

  static constexpr Position kSealed = 1;  // no collective has an odd position

  const Epoch epoch;
  const std::vector<int> members;  ///< ids
  const int rank;
  std::atomic<Position> commit = 0;
  std::optional<Position> committed;  ///< by the verdict that has ended this view
  std::vector<Notice> notices;        ///< in the order heard; each allows fewer calls than the one before
  std::optional<Notice> timeout;      ///< the first, even if it allows more
  std::optional<Notice> furthest;     ///< of the rank that has completed the most calls
  Position withdrawn = UINT64_MAX;    ///< the first call that a rank has given up
  std::map<int, Answer> answers;
  std::map<int, Wait> waits;
  std::map<int, Address> addresses;
  Time queried{};
};

}  // namespace dictcomm::detail::control
