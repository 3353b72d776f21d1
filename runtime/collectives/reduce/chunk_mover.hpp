#pragma once
#include <cstddef>
#include <span>

#include "runtime/collectives/reduce/slabs.hpp"

namespace dictcomm::detail {

/// Elements of some subtrees, to be combined.
struct Fold {
  Segment segment;
  const Step& step;
  /// Of each of the step's subtrees; null for one that contributes nothing. It lasts only for the call.
  std::span<const std::byte* const> inputs;
  std::byte* output;  ///< the results in the last step, and wide elements before that; may be one of the inputs
  bool is_flat;       ///< so that the inputs show which ranks are the sources of a non-finite result
};

/// What a large reduction does with memory, on the host or on a device. A round is begin(), any sends and fetches,
/// wait(), and then any work on what has arrived. All ranks go through all rounds.
class ChunkMover {
 public:
  struct Traits {
    std::size_t smallest_chunk;
    std::size_t largest_chunk;
    bool overlaps_slabs;  ///< a slab starts in every round, and not when the last one has ended
    bool folds_in_place;  ///< a fold may write straight over this rank's input
  };

  virtual ~ChunkMover() = default;

  /// Aligned to 16 bytes. It lasts until finish().
  virtual std::byte* allocate(std::size_t size) = 0;

  virtual void begin() = 0;
  /// In the message, each part is aligned to 16 bytes.
  virtual void send(int peer, std::span<const ByteView> parts) = 0;
  virtual void fetch(int peer, std::size_t size, ByteView& view) = 0;
  virtual void wait() = 0;

  virtual void fold(const Fold& fold) = 0;
  /// Notes this rank if its input is not finite at a place where the results are not. Comes before the copy over it.
  virtual void trace(const Segment& segment, const std::byte* results) = 0;
  virtual void copy(const std::byte* from, std::byte* to, std::size_t size) = 0;
  /// After the last round.
  virtual void finish() = 0;
};

}  // namespace dictcomm::detail
