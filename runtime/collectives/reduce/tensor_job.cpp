#include "runtime/collectives/reduce/tensor_job.hpp"

#include <algorithm>
#include <cstring>

namespace dictcomm::detail {
namespace {

constexpr std::size_t kTileBytes = 4096;  // a few tiles stay in the first-level cache between passes
constexpr std::size_t kTreeDepth = 32;    // one tile for each level of the tree

struct alignas(64) Tile {
  std::byte bytes[kTileBytes];
};
constexpr Tile kZeros{};

/// Reduces one tile of elements at a time, so that each input is read from memory once.
class TileReducer {
 public:
  /// The inputs and the output begin at the job's element numbered `origin`.
  TileReducer(const TensorJob& job, std::size_t origin, Findings& findings)
      : job_(job), kernels_(*job.kernels), findings_(findings), origin_(origin) {}

  /// Calls `visit()` with each tile of the elements from `first` up to `count` selected.
  template <class Visit>
  void for_each_tile(std::size_t first, std::size_t count, Visit visit) {
    const std::size_t step = kTileBytes / kernels_.wide_size;
    for (first_ = first; first_ < count; first_ += step) {
      count_ = std::min(step, count - first_);
      visit();
    }
  }

  /// The combined elements of the inputs from `first` up to `last`; null if none contributes. `bounds` is as in
  /// SubtreeInputs, or empty if each input is a rank's. Uses tiles from `tile` on.
  const std::byte* fold(std::span<const std::byte* const> inputs, std::span<const int> bounds, int first, int last,
                        Tile* tile) const {
    if (last - first == 1) {
      const int rank = bounds.empty() ? first : bounds[first];
      if (!bounds.empty() && bounds[last] - rank > 1)
        return inputs[first] != nullptr ? wide_at(inputs[first]) : nullptr;
      if (job_.weights[rank] == 0) return nullptr;
      if (kernels_.input_is_wide && job_.weights[rank] == 1) return input_at(inputs[first]);
      kernels_.widen(input_at(inputs[first]), tile->bytes, count_, job_.weights[rank]);
      return tile->bytes;
    }
    const int middle = bounds.empty() ? tree_split(first, last) : static_cast<int>(subtree_split(bounds, first, last));
    const std::byte* left = fold(inputs, bounds, first, middle, tile);
    const std::byte* right = fold(inputs, bounds, middle, last, left != nullptr ? tile + 1 : tile);
    if (left == nullptr || right == nullptr) return left != nullptr ? left : right;
    kernels_.combine(left, right, tile->bytes, count_);
    return tile->bytes;
  }

  const std::byte* with_zero(const std::byte* wide, Tile& tile) const {
    if (!job_.add_zero) return wide;
    kernels_.combine(wide, kZeros.bytes, tile.bytes, count_);
    return tile.bytes;
  }

  bool is_finite(const std::byte* wide) const { return kernels_.all_finite(wide, count_); }

  /// Notes `rank` if its input is not finite at some place where the result is not.
  void suspect(int rank, const std::byte* input, const std::byte* wide) const {
    const DType dtype = job_.recipe.input;
    const bool is_alone = job_.fields == 1;
    if ((is_alone && findings_.non_finite_sources.contains({job_.field, rank})) ||
        all_finite(dtype, input_at(input), count_))
      return;
    for (std::size_t i = 0; i < count_; ++i) {
      if (!all_finite(dtype, input_at(input) + i * item_size(dtype), 1) &&
          !kernels_.all_finite(wide + i * kernels_.wide_size, 1)) {
        findings_.non_finite_sources.emplace(field_at(i), rank);
        if (is_alone) return;
      }
    }
  }

  void finish(const std::byte* wide, std::byte* output) const {
    output += first_ * item_size(job_.recipe.output);
    if (kernels_.finish(wide, output, count_, job_.denominator)) return;
    std::size_t misfit = 0;
    for (Int128 ignored = 0;
         misfit + 1 < count_ && kernels_.finish(wide + misfit * kernels_.wide_size, &ignored, 1, 1);)
      ++misfit;
    findings_.overflows.insert(field_at(misfit));
  }

  void keep(const std::byte* wide, std::byte* output) const {
    std::memmove(output + first_ * kernels_.wide_size, wide, count_ * kernels_.wide_size);
  }

  const std::byte* wide_at(const std::byte* wide) const { return wide + first_ * kernels_.wide_size; }

 private:
  std::uint32_t field_at(std::size_t in_tile) const { return job_.field_at(origin_ + first_ + in_tile); }
  const std::byte* input_at(const std::byte* input) const { return input + first_ * item_size(job_.recipe.input); }

  const TensorJob& job_;
  const Kernels& kernels_;
  Findings& findings_;
  std::size_t origin_;
  std::size_t first_ = 0;
  std::size_t count_ = 0;
};

// Not inlined, as its tiles make a large frame.
__attribute__((noinline)) void reduce_tiles(const TensorJob& job, std::span<const std::byte* const> inputs,
                                            std::size_t origin, std::size_t first, std::size_t count, std::byte* output,
                                            Findings& findings) {
  Tile tiles[kTreeDepth];
  TileReducer reducer(job, origin, findings);
  reducer.for_each_tile(first, count, [&] {
    const std::byte* wide =
        reducer.with_zero(reducer.fold(inputs, {}, 0, static_cast<int>(inputs.size()), tiles), tiles[0]);
    // Before the output is written, since in place that is one of the inputs.
    if (!reducer.is_finite(wide)) {
      for (int rank = 0; rank < std::ssize(inputs); ++rank) {
        if (job.weights[rank] != 0) reducer.suspect(rank, inputs[rank], wide);
      }
    }
    reducer.finish(wide, output);
  });
}

}  // namespace

void reduce_elements(const TensorJob& job, std::span<const std::byte* const> inputs, std::size_t first,
                     std::size_t count, std::byte* output, Findings& findings) {
  bool is_plain_sum =
      job.kernels->fused_sum != nullptr && !job.add_zero && inputs.size() >= 2 && inputs.size() <= kMaxFusedInputs;
  for (std::size_t rank = 0; is_plain_sum && rank < inputs.size(); ++rank) is_plain_sum = job.weights[rank] == 1;
  const std::size_t done = is_plain_sum ? job.kernels->fused_sum(inputs, output, count, job.denominator) : 0;
  if (done != count) reduce_tiles(job, inputs, first, done, count, output, findings);
}

void reduce_subtrees(const TensorJob& job, const SubtreeInputs& inputs, std::size_t first, std::size_t count,
                     std::byte* output, Findings& findings) {
  Tile tiles[kTreeDepth];
  TileReducer reducer(job, first, findings);
  reducer.for_each_tile(0, count, [&] {
    const std::byte* wide =
        reducer.fold(inputs.elements, inputs.bounds, 0, static_cast<int>(inputs.elements.size()), tiles);
    inputs.is_last ? reducer.finish(reducer.with_zero(wide, tiles[0]), output) : reducer.keep(wide, output);
  });
}

// Where an input is not finite, its wide result is finite exactly if the narrowed one is.
void trace_non_finite(const TensorJob& job, int rank, std::size_t first, std::size_t count, const std::byte* results,
                      Findings& findings) {
  const DType dtype = job.recipe.input;
  const std::size_t item = item_size(dtype);
  const std::byte* const input = job.input + first * item;
  if (all_finite(dtype, results, count) || all_finite(dtype, input, count)) return;
  for (std::size_t i = 0; i < count; ++i) {
    if (all_finite(dtype, input + i * item, 1) || all_finite(dtype, results + i * item, 1)) continue;
    findings.non_finite_sources.emplace(job.field_at(first + i), rank);
    if (job.fields == 1) return;
  }
}

bool finish_elements(const TensorJob& job, const std::byte* wide, int rank, Findings& findings) {
  Tile tile;
  TileReducer reducer(job, 0, findings);
  bool finite = true;
  reducer.for_each_tile(0, job.count, [&] {
    const std::byte* result = reducer.with_zero(reducer.wide_at(wide), tile);
    if (!reducer.is_finite(result)) {
      finite = false;
      if (job.input != nullptr) reducer.suspect(rank, job.input, result);
    }
    reducer.finish(result, job.output);
  });
  return finite;
}

}  // namespace dictcomm::detail
