#pragma once
// How a large reduction is divided. The tensors, taken end to end, are cut into rounds of one chunk for each rank.
// A rank is sent everyone's part of its chunk, reduces it, and sends the result to all. So each element is reduced
// once, along the same tree as anywhere else; a ring would give other bits.
#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <dictcomm/detail/byte_stream.hpp>

#include "runtime/collectives/reduce/tensor_job.hpp"

namespace dictcomm::detail {

/// Adjacent elements of one tensor.
struct Segment {
  const TensorJob* job;
  std::size_t first;
  std::size_t count;

  const std::byte* input() const { return job->input + first * item_size(job->recipe.input); }
  std::byte* output() const { return job->output + first * item_size(job->recipe.output); }
};
using Chunk = std::vector<Segment>;
using Round = std::vector<Chunk>;

/// In place of a rank: a chunk's results, and not some rank's inputs.
inline constexpr int kResults = -1;

inline std::size_t message_bytes(const Segment& segment, int rank) {
  if (rank == kResults) return segment.count * item_size(segment.job->recipe.output);
  return segment.job->weights[rank] != 0 ? segment.count * item_size(segment.job->recipe.input) : 0;
}

/// Lays out the message that holds one rank's inputs to a chunk, or its results, and returns the size.
/// `place(segment, offset, length)` is told where each segment lies.
template <class Place>
std::size_t lay_out(const Chunk& chunk, int rank, Place place) {
  std::size_t size = 0;
  for (const Segment& segment : chunk) {
    const std::size_t length = message_bytes(segment, rank);
    if (length == 0) continue;
    size = round_up(size, kElementAlignment);
    place(segment, size, length);
    size += length;
  }
  return size;
}

inline std::size_t message_bytes(const Chunk& chunk, int rank) {
  return lay_out(chunk, rank, [](const Segment&, std::size_t, std::size_t) {});
}

/// Calls `visit(segment, operands)` for each segment of `me`'s chunk, where `operands` has the elements of each rank
/// that contributes. `inputs` are the other ranks' messages, and are used up.
template <class Visit>
void for_each_segment(const Chunk& chunk, int me, std::span<ByteView> inputs, std::span<const std::byte*> operands,
                      Visit visit) {
  for (const Segment& segment : chunk) {
    for (int rank = 0; rank < std::ssize(inputs); ++rank) {
      const std::size_t length = message_bytes(segment, rank);
      if (length == 0) continue;
      operands[rank] = rank == me ? segment.input() : inputs[rank].data();
      if (rank != me)
        inputs[rank] = inputs[rank].subspan(std::min(round_up(length, kElementAlignment), inputs[rank].size()));
    }
    visit(segment, operands);
  }
}

class ChunkCutter {
 public:
  /// What a tensor takes of the rounds.
  static std::size_t cost(const Recipe& recipe, std::size_t count) {
    return round_up(count * element_cost(recipe), kElementAlignment);
  }

  /// Chunks come out as even as they can between the two sizes.
  static std::size_t chunk_bytes_for(std::size_t cost, std::size_t ranks, std::size_t smallest, std::size_t largest) {
    constexpr std::size_t kUnit = 64;
    largest = std::max(largest, kUnit);
    const std::size_t rounds = std::max<std::size_t>(1, (cost + ranks * largest - 1) / (ranks * largest));
    const std::size_t even = round_up((cost + ranks * rounds - 1) / (ranks * rounds), kUnit);
    return std::min(largest, std::max(even, smallest));
  }

  ChunkCutter(std::span<const TensorJob> jobs, std::size_t ranks, std::size_t smallest, std::size_t largest)
      : uncut_(jobs) {
    std::size_t total = 0;
    for (const TensorJob& job : jobs) total += cost(job.recipe, job.count);
    chunk_bytes_ = chunk_bytes_for(total, ranks, smallest, largest);
  }

  std::size_t chunk_bytes() const { return chunk_bytes_; }

  /// Fills the round's chunks; false if nothing was left.
  bool cut(Round& round) {
    const bool any = !uncut_.empty();
    for (Chunk& chunk : round) {
      chunk.clear();
      for (std::size_t room = chunk_bytes_; !uncut_.empty() && room >= element_cost(uncut_[0].recipe);) {
        const TensorJob& job = uncut_[0];
        const std::size_t count = std::min(job.count - next_, room / element_cost(job.recipe));
        chunk.push_back({&job, next_, count});
        room -= std::min(room, cost(job.recipe, count));
        next_ += count;
        if (next_ == job.count) {
          uncut_ = uncut_.subspan(1);
          next_ = 0;
        }
      }
    }
    return any;
  }

 private:
  static std::size_t element_cost(const Recipe& recipe) {
    return std::max(item_size(recipe.input), item_size(recipe.output));
  }

  std::span<const TensorJob> uncut_;
  std::size_t next_ = 0;  // element of the first uncut job
  std::size_t chunk_bytes_;
};

}  // namespace dictcomm::detail
