#pragma once
#include <climits>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "runtime/collectives/reduce/chunk_mover.hpp"
#include "runtime/core/group.hpp"

namespace dictcomm::detail {

/// Takes large tensors through the steps of a ReduceSchedule, slab by slab: a reduce-scatter, and an all-gather back.
class ReduceScatter {
 public:
  /// A step joins no more subtrees than this, nor than the group's radix.
  explicit ReduceScatter(int most_subtrees = INT_MAX) : most_subtrees_(most_subtrees) {}

  /// The same on every call.
  const ReduceSchedule& schedule(const Group& group);
  /// What run() allocates for slabs of this size, if the mover neither overlaps them nor folds in place.
  std::size_t room(const Group& group, std::size_t slab_bytes);
  /// The size of the slabs that run() cuts.
  std::size_t slab_bytes(const Group& group, std::span<const TensorJob> jobs, const ChunkMover::Traits& traits);

  /// Gives the mover only the findings of this rank's own part.
  void run(const Group& group, std::span<const TensorJob> jobs, ChunkMover& mover, const ChunkMover::Traits& traits);

 private:
  /// One on its way through the steps.
  struct Slab {
    std::vector<Segment> segments;
    int round = 0;
    // For the part that this rank owns.
    std::byte* partials = nullptr;
    std::byte* results = nullptr;  // null if they go straight into the output
  };
  /// What has been posted for one chunk in this round.
  struct Task {
    const Slab* slab;
    const Step* step;
    const Chunk* chunk;
    bool is_results;
    std::vector<ByteView> messages;  // of each subtree; or only the results
  };

  template <class Visit>
  void for_each_segment(const Slab& slab, const Chunk& chunk, Visit visit) const;
  std::byte* place_in(std::byte* owned, const Segment& whole, const Segment& part, std::size_t item) const;
  std::byte* results_of(const Slab& slab, const Segment& whole, const Segment& part) const;
  const std::byte* own_input(const Slab& slab, const Step& step, const Segment& whole, const Segment& part) const;
  Task& add_task(const Slab& slab, const Step& step, const Chunk& chunk, bool is_results);

  void post(const Slab& slab);
  void post_inputs(const Slab& slab, const Step& step, const Chunk& chunk);
  void post_results(const Slab& slab, const Step& step, const Chunk& chunk, bool is_relay_round);
  void fold(Task& task);
  void store(const Task& task);

  int most_subtrees_;
  std::optional<ReduceSchedule> schedule_;
  int me_ = 0;
  ChunkMover* mover_ = nullptr;
  std::size_t slab_bytes_ = 0;
  std::size_t first_owned_ = 0;
  std::vector<Slab> slabs_;  // a ring
  std::vector<Task> tasks_;  // kept, for their memory
  std::size_t task_count_ = 0;
  std::vector<ByteView> parts_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace dictcomm::detail
