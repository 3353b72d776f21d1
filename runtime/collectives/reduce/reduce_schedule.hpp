#pragma once
// Who reduces which part of a large reduction, as arithmetic on rank numbers.
//
// The elements of each subtree of the tree over ranks are shared out evenly among its ranks. A step joins up to a radix
// of subtrees: each part goes from its holder in each of them to its owner in the larger one, who combines them. The
// results come back the same way. So each element is reduced along the same tree as anywhere else, where a ring would
// give other bits. Subtrees that lie on one host are joined first, and few enough ranks take a single step.
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/core/hosts.hpp"

namespace dictcomm::detail {

/// A place in a slab, which is as much of the tensors as goes through the steps at once.
struct Fraction {
  static constexpr std::size_t kUnit = 64;

  std::uint64_t part;
  std::uint64_t whole;

  /// In a slab whose size is a multiple of kUnit.
  std::size_t of(std::size_t bytes) const { return bytes / kUnit * part / whole * kUnit; }
  friend bool operator<(Fraction a, Fraction b) { return a.part * b.whole < b.part * a.whole; }
};

/// A part of the slab that has one owner in a step, and one holder in each subtree.
struct Chunk {
  Fraction from;
  Fraction to;
  int owner;
  std::vector<int> holders{};
  // The results enter a host once. If it has several holders, one of them relays to the others in a further round.
  int source = -1;             ///< who sends them to this rank, if anyone
  std::vector<int> targets{};  ///< whom this rank sends them to

  std::size_t bytes(std::size_t slab) const { return to.of(slab) - from.of(slab); }
};

struct Step {
  int depth;                  ///< 0 for the one that joins all ranks
  std::vector<int> bounds;    ///< the first rank of each subtree, and then the end
  std::size_t own;            ///< this rank's subtree
  std::vector<Chunk> chunks;  ///< those that this rank owns or holds

  /// Whether a subtree is a single rank, which gives its input as it is. Others give their elements combined.
  bool is_rank(std::size_t subtree) const { return bounds[subtree + 1] - bounds[subtree] == 1; }
};

class ReduceSchedule {
 public:
  ReduceSchedule(const Hosts& hosts, int rank, int size, int radix);

  /// This rank's.
  std::span<const Step> steps() const { return steps_; }
  /// Whether one step joins the ranks themselves.
  bool is_flat() const { return depths_ == 1; }

  // A slab takes this many rounds, and these are a step's among them. Relays send in the round after the results.
  int rounds() const { return depths_ * (has_relays_ ? 3 : 2); }
  int inputs_round(const Step& step) const { return depths_ - 1 - step.depth; }
  int results_round(const Step& step) const { return depths_ + step.depth * (has_relays_ ? 2 : 1); }

  /// All that this rank owns in any step lies between these.
  Fraction first_owned() const { return first_owned_; }
  Fraction last_owned() const { return last_owned_; }
  /// The most that this rank sends, or receives, in one round of a slab of this size.
  std::size_t most_traffic(std::size_t slab) const;

 private:
  class Builder;

  int rank_;
  std::vector<Step> steps_;
  int depths_ = 1;
  bool has_relays_ = false;
  Fraction first_owned_{1, 1};
  Fraction last_owned_{0, 1};
};

}  // namespace dictcomm::detail
