// Works out when all members that are left have answered to the same losses. Nothing here does I/O.
#pragma once
#include <map>
#include <optional>
#include <vector>

#include "transports/membership/messages.hpp"

namespace dictcomm::detail::control {

/// The members of one view stand in a ring. Each counts how many, from itself on, have either answered or are lost, and
/// tells its neighbours. A neighbour's count extends its own where the two meet, so the counts double in each round.
///
/// A new loss, or the proof of one, makes all answers void. Losses travel ahead of counts on every link, so a rank
/// knows at least those that a count was made with, and their weight tells whether it knows more.
class RollCall {
 public:
  /// `members` are ids, ascending, with this rank's among them.
  RollCall(Epoch epoch, int id, std::vector<int> members);

  Epoch epoch() const { return epoch_; }
  const std::vector<int>& members() const { return members_; }
  const std::map<int, Loss>& losses() const { return losses_; }
  /// A member that is not lost.
  bool is_present(int id) const;
  std::vector<int> present() const;
  /// The next of them in the ring. A count can only go round while each has a link to that.
  std::optional<int> successor() const;

  /// Whether that was news. A loss of this rank itself, or of one that is no member, never is.
  bool add(const Loss& loss);
  void hear(int neighbour, const Roll& roll);
  /// Answers for this rank, and takes in what has been heard. Tells whether the count has grown.
  bool advance(Position committed);
  /// Empty until this rank has answered.
  std::optional<Roll> answer() const;
  bool is_complete() const { return count_ == size(); }
  /// Whether those present are a strict majority of the members that are not proved to be gone.
  bool has_quorum() const;

 private:
  int size() const { return static_cast<int>(members_.size()); }
  int member_ahead(int distance) const { return members_[(rank_ + distance) % size()]; }
  std::uint64_t weight() const { return losses_.size() + proved_; }

  Epoch epoch_;
  std::vector<int> members_;
  int rank_;
  std::map<int, Loss> losses_;  // by id
  std::size_t proved_ = 0;
  int count_ = 0;
  Position committed_ = UINT64_MAX;
  std::map<int, int> heard_;  // counts, by how far ahead the neighbour is
};

/// Where an id stands among ascending members, or would.
int rank_of(int id, const std::vector<int>& members);

}  // namespace dictcomm::detail::control
