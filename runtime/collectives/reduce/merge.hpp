#pragma once
#include <array>
#include <span>

#include "runtime/collectives/reduce/partial.hpp"
#include "runtime/core/group.hpp"

namespace dictcomm::detail {

/// Combines the messages of neighbouring blocks of ranks along the tree: all ranks' own after a direct exchange, and
/// otherwise two at a time. Messages with different plans are first moved to the plan of their union.
class Merger {
 public:
  explicit Merger(PlanCache& plans) : plans_(plans) {}

  /// Takes the lowest block first, and keeps pointers into the messages. Null if some rank has new keys.
  Partial* run(std::span<const ByteView> messages, bool absent_is_zero, int read_ahead = -1);
  /// Reads this rank's message while the others travel. run() is then to be told so.
  void read_ahead(int rank, ByteView message, bool absent_is_zero) {
    parts_[rank].read(message, plans_, absent_is_zero);
  }
  /// A Merge. What it writes has a size that depends on the keys, and not on the ranks.
  void merge(ByteView left, ByteView right, bool absent_is_zero, ByteWriter& out);
  /// Each message of the last run(), with the plan of its result.
  std::span<const Partial> parts() const { return std::span(parts_).first(size_); }
  /// Lets their elements outlast the messages.
  void keep_elements();

 private:
  void unite();
  Partial& fold(int low, int high);

  PlanCache& plans_;
  std::size_t size_ = 0;
  std::array<Partial, kMaxDirectRanks> parts_;
  std::array<Partial, kMaxDirectRanks> merged_;  // by the place where the tree divides
  std::array<std::vector<std::byte>, kMaxDirectRanks> kept_;
};

}  // namespace dictcomm::detail
