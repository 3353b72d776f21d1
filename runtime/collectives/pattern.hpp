#pragma once
#include "runtime/core/call.hpp"

namespace dictcomm::detail {

/// Who sends a dict to whom in a call. all_to_all is the general case, and each other kind leaves some pairs out.
class Pattern {
 public:
  explicit Pattern(const Call& call)
      : kind_(call.identity().kind), root_(call.identity().root), size_(call.group().size()), last_(size_) {}

  /// The same, for the senders from `first` up to `last`.
  Pattern among(int first, int last) const {
    Pattern turn = *this;
    turn.first_ = first;
    turn.last_ = last;
    return turn;
  }

  /// Whether a sender's one part is for all ranks.
  bool is_common() const { return kind_ <= CallKind::all_gather_object || is_broadcast(kind_); }
  /// Whether a sender has a part for each rank.
  bool is_personal() const { return kind_ == CallKind::scatter || kind_ == CallKind::all_to_all; }
  /// The parts of one sender, and which of them is for a receiver.
  int parts() const { return is_personal() ? size_ : 1; }
  int part_for(int rank) const { return is_personal() ? rank : 0; }

  bool gives(int rank) const {
    const bool is_from_root = is_broadcast(kind_) || kind_ == CallKind::scatter || is_transfer();
    return rank >= first_ && rank < last_ && (!is_from_root || rank == root_);
  }
  bool receives(int rank) const {
    if (is_transfer() || kind_ == CallKind::broadcast_in_place) return rank != root_;
    return !is_gather(kind_) || rank == root_;
  }
  bool sends(int from, int to) const { return gives(from) && receives(to); }

 private:
  bool is_transfer() const { return kind_ >= CallKind::send; }

  CallKind kind_;
  int root_;
  int size_;
  int first_ = 0;
  int last_;
};

}  // namespace dictcomm::detail
