#pragma once
// What the three kernels do, as plain functions of one task and one thread among `threads`.
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.hpp"

namespace dictcomm::detail {

/// In each block of every kernel.
inline constexpr unsigned kThreads = 256;

/// The strided side of a Move.
struct Layout {
  static constexpr int kMaxDimensions = 6;

  std::int64_t shape[kMaxDimensions];
  std::int64_t strides[kMaxDimensions];  ///< in bytes
  std::int32_t dimensions;
  std::int32_t is_source;
};

/// Copies `count` units of 1, 2, 4, 8 or 16 bytes, starting at unit `first`.
struct Move {
  const std::byte* from;
  std::byte* to;
  const Layout* layout;  ///< null if both sides are contiguous
  std::uint64_t first;
  std::uint32_t count;
  std::uint32_t unit;
};

struct alignas(16) Words {
  std::uint64_t low, high;
};

template <class Unit>
DICTCOMM_ELEMENTWISE void move_units(const Move& move, unsigned thread, unsigned threads) {
  for (std::uint64_t i = move.first + thread; i < move.first + move.count; i += threads) {
    auto from = static_cast<std::int64_t>(i * sizeof(Unit));
    std::int64_t to = from;
    if (const Layout* layout = move.layout) {
      std::int64_t offset = 0;
      auto rest = static_cast<std::int64_t>(i);
      for (int d = layout->dimensions - 1; d >= 0; --d) {
        offset += rest % layout->shape[d] * layout->strides[d];
        rest /= layout->shape[d];
      }
      (layout->is_source != 0 ? from : to) = offset;
    }
    *reinterpret_cast<Unit*>(move.to + to) = *reinterpret_cast<const Unit*>(move.from + from);
  }
}

DICTCOMM_ELEMENTWISE void run_move(const Move move, unsigned thread, unsigned threads) {
  if (move.unit == 16) return move_units<Words>(move, thread, threads);
  if (move.unit == 8) return move_units<std::uint64_t>(move, thread, threads);
  if (move.unit == 4) return move_units<std::uint32_t>(move, thread, threads);
  if (move.unit == 2) return move_units<std::uint16_t>(move, thread, threads);
  move_units<std::uint8_t>(move, thread, threads);
}

/// One rank's elements. Operands are listed by rank, and evaluated as a postfix expression.
struct Operand {
  const std::byte* elements;
  double weight;
  std::uint64_t merges;  ///< how often to combine the two latest results once this one is pushed
};

/// Reduces the elements from `first` up to `first + count`.
struct ReduceTask {
  static constexpr int kMaxTreeDepth = 24;

  Recipe recipe{};
  const Operand* operands = nullptr;
  std::byte* output = nullptr;  ///< may be an operand's elements; null to look for non-finite values only
  /// Pinned flags, which are only ever set: one for each operand that is a source of a non-finite result, then one
  /// for overflow.
  std::uint8_t* found = nullptr;
  double denominator = 1;
  std::uint64_t first = 0;
  std::uint32_t count = 0;
  std::uint32_t operand_count = 0;
  bool add_zero = false;
};

template <class W, class T>
DICTCOMM_ELEMENTWISE W fold_operands(const ReduceTask& task, std::uint64_t i) {
  W waiting[ReduceTask::kMaxTreeDepth];
  int depth = 0;
  W top{};
  for (std::uint32_t k = 0; k < task.operand_count; ++k) {
    const Operand& operand = task.operands[k];
    const W left = top;
    top = widen<W>(reinterpret_cast<const T*>(operand.elements)[i], operand.weight);
    if (operand.merges == 0) {
      if (k != 0) waiting[depth++] = left;
      continue;
    }
    top = combine(task.recipe.op, left, top);
    for (std::uint64_t merge = 1; merge < operand.merges; ++merge) top = combine(task.recipe.op, waiting[--depth], top);
  }
  return task.add_zero ? combine(task.recipe.op, top, W{}) : top;
}

template <class Out, class W>
DICTCOMM_ELEMENTWISE void store_result(const ReduceTask& task, std::uint64_t i, W wide) {
  Out& out = reinterpret_cast<Out*>(task.output)[i];
  if constexpr (kIsExact<Out>) {
    if (!fits<Out>(wide)) task.found[task.operand_count] = 1;
    out = narrow<Out>(wide);
  } else {
    out = task.denominator == 1 ? narrow<Out>(wide) : narrow<Out>(divide(wide, task.denominator));
  }
}

template <class W, class T>
DICTCOMM_ELEMENTWISE void reduce_elements_of(const ReduceTask& task, unsigned thread, unsigned threads) {
  for (std::uint64_t i = task.first + thread; i < task.first + task.count; i += threads) {
    const W wide = fold_operands<W, T>(task, i);
    for (std::uint32_t k = 0; !is_finite(wide) && k < task.operand_count; ++k) {
      if (!is_finite(reinterpret_cast<const T*>(task.operands[k].elements)[i])) task.found[k] = 1;
    }
    if (task.output == nullptr) continue;
    // A recipe's output is its input's dtype, or else the one that goes with its operation.
    if (task.recipe.output == task.recipe.input) {
      if constexpr (kNarrowsTo<W, T>) store_result<T>(task, i, wide);
    } else if constexpr (std::is_same_v<W, std::uint8_t>) {
      store_result<Truth>(task, i, wide);
    } else if constexpr (kIsExact<W>) {
      task.recipe.op == Op::mean ? store_result<double>(task, i, wide) : store_result<std::int64_t>(task, i, wide);
    } else if constexpr (kIsExact<T>) {
      store_result<double>(task, i, wide);
    }
  }
}

/// W is the task's wide type.
template <class W>
DICTCOMM_ELEMENTWISE void run_reduce(const ReduceTask task, unsigned thread, unsigned threads) {
  with_element_type(task.recipe.input, [&]<class T>(T /*zero*/) {
    if constexpr (kWidensTo<T, W>) reduce_elements_of<W, T>(task, thread, threads);
  });
}

/// Copies every `step`th of the words from `first` up to `last`, and gives their share of a checksum, which is a
/// wrapping sum. Each word is mixed with its position, by a bijection, so any change to one word shows, and zeros,
/// repeats and reorderings are as unlikely to pass as noise is.
DICTCOMM_ELEMENTWISE std::uint64_t run_summed_copy(const Words* from, Words* to, std::uint64_t first,
                                                   std::uint64_t last, unsigned step) {
  const auto mix = [](std::uint64_t word, std::uint64_t position) {
    word += (position + 1) * 0x9e3779b97f4a7c15U;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93U;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93U;
    return word ^ word >> 32;
  };
  std::uint64_t sum = 0;
  for (std::uint64_t i = first; i < last; i += step) {
    const Words words = from[i];
    to[i] = words;
    sum += mix(words.low, 2 * i) + mix(words.high, 2 * i + 1);
  }
  return sum;
}

}  // namespace dictcomm::detail
