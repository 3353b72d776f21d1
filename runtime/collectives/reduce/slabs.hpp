#pragma once
// How a large reduction is divided. The tensors, taken end to end, are cut into slabs of one chunk for each rank.
#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <dictcomm/detail/byte_stream.hpp>

#include "runtime/collectives/reduce/reduce_schedule.hpp"
#include "runtime/collectives/reduce/tensor_job.hpp"

namespace dictcomm::detail {

/// Adjacent elements of one tensor, and their place in a slab.
struct Segment {
  const TensorJob* job;
  std::size_t first;
  std::size_t count;
  std::size_t offset;
  std::size_t cost;  ///< of an element

  std::size_t end() const { return offset + count * cost; }
  const std::byte* input() const { return job->input + first * item_size(job->recipe.input); }
  std::byte* output() const { return job->output + first * item_size(job->recipe.output); }
  std::size_t output_bytes() const { return count * item_size(job->recipe.output); }
  /// The elements from one place in the slab up to another. It must have some there.
  Segment within(std::size_t from, std::size_t to) const {
    if (from <= offset && end() <= to) return *this;
    from = std::max(from, offset);
    return {job, first + (from - offset) / cost, (std::min(to, end()) - from) / cost, from, cost};
  }
};

class SlabCutter {
 public:
  /// What an element takes of a slab: its size in the widest form in which it travels.
  static std::size_t element_cost(const Recipe& recipe, const ReduceSchedule& schedule) {
    const std::size_t wide = schedule.is_flat() ? 0 : kernels_for(recipe).wide_size;
    return std::max({item_size(recipe.input), item_size(recipe.output), wide});
  }
  static std::size_t cost(const Recipe& recipe, std::size_t count, const ReduceSchedule& schedule) {
    return round_up(count * element_cost(recipe, schedule), kElementAlignment);
  }

  /// Chunks come out as even as they can between the two sizes.
  static std::size_t slab_bytes_for(std::size_t cost, std::size_t ranks, std::size_t smallest, std::size_t largest) {
    constexpr std::size_t kUnit = Fraction::kUnit;
    largest = std::max(largest / kUnit * kUnit, kUnit);
    const std::size_t slabs = std::max<std::size_t>(1, (cost + ranks * largest - 1) / (ranks * largest));
    const std::size_t even = (cost + ranks * slabs - 1) / (ranks * slabs);
    return ranks * std::min(largest, round_up(std::max(even, smallest), kUnit));
  }

  SlabCutter(std::span<const TensorJob> jobs, const ReduceSchedule& schedule, std::size_t slab_bytes)
      : uncut_(jobs), schedule_(schedule), slab_bytes_(slab_bytes) {}

  bool is_done() const { return uncut_.empty(); }

  void cut(std::vector<Segment>& slab) {
    slab.clear();
    for (std::size_t offset = 0; !uncut_.empty() && offset < slab_bytes_;) {
      const TensorJob& job = uncut_[0];
      const std::size_t cost = element_cost(job.recipe, schedule_);
      const std::size_t count = std::min(job.count - next_, (slab_bytes_ - offset) / cost);
      if (count != 0) slab.push_back({&job, next_, count, offset, cost});
      offset += round_up(count * cost, kElementAlignment);
      next_ += count;
      if (next_ != job.count) continue;
      uncut_ = uncut_.subspan(1);
      next_ = 0;
    }
  }

 private:
  std::span<const TensorJob> uncut_;
  const ReduceSchedule& schedule_;
  std::size_t slab_bytes_;
  std::size_t next_ = 0;  // element of the first uncut job
};

}  // namespace dictcomm::detail
