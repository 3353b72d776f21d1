// After a death, works out when all the dead are known. Nothing here does I/O.
#pragma once
#include <map>
#include <optional>
#include <string>

#include "transports/membership/messages.hpp"
#include "transports/membership/rank_names.hpp"

namespace dictcomm::detail::control {

/// Ranks stand in a ring. Each counts how many, from itself on, have either answered or are known to be dead, and
/// tells its neighbours. A neighbour's count extends its own where the two meet, so the counts double in each round.
/// Deaths travel ahead of counts on every link, so a rank that has counted the whole ring knows them all.
class RollCall {
 public:
  RollCall(int rank, int size) : rank_(rank), size_(size) {}

  /// Whether that was news: another rank, or the fate of a known one.
  bool add(const Death& death);
  void hear(int neighbour, Roll roll);
  /// Answers for this rank, and takes in what has been heard. Gives the count if that has grown.
  std::optional<Roll> advance();
  void finish() { count_ = size_; }

  const std::map<int, std::string>& deaths() const { return deaths_; }
  int count() const { return count_; }
  bool is_complete() const { return count_ == size_; }
  /// The next rank of the ring that is not known to be dead. A count can only go round while each has a link to that.
  std::optional<int> successor() const;
  /// Names all the dead.
  Error failure(const RankNames& names) const;

 private:
  int rank_;
  int size_;
  int count_ = 0;
  std::map<int, std::string> deaths_;  // their fates, by rank
  std::map<int, int> heard_;           // counts, by how far ahead the neighbour is
};

}  // namespace dictcomm::detail::control
