#pragma once
// What the kernels that reduce do, as plain functions of one task and one thread among `threads`. A thread takes 16
// bytes of each input at a time.
//
// No kernel may need more than the 1 KiB of stack that CUDA sets aside: its launch would wait for the whole device.
#include "transports/cuda/words.hpp"

namespace dictcomm::detail {

template <class T>
inline constexpr unsigned kPerWords = sizeof(Words) / sizeof(T);
/// How many elements are worked on side by side, in registers. The narrowest types would take too many of those.
template <class T>
inline constexpr unsigned kLanes = sizeof(T) == 1 || (sizeof(T) == 2 && kIsExact<T>) ? 1 : kPerWords<T>;

/// Values of type U, for as many elements of type T.
template <class U, class T>
struct Lanes {
  U at[kLanes<T>];
};

/// The elements that a thread has in hand, which are fewer than its lanes only at the end.
struct Stretch {
  std::uint64_t first;
  unsigned count;
};

template <class T>
DICTCOMM_ELEMENTWISE Words load_checked(const Operand& operand, Stretch stretch, std::uint64_t& share) {
  const Words words = load_words(operand.elements + stretch.first * sizeof(T), stretch.count * sizeof(T));
  if (operand.position != Operand::kUnchecked)
    share += checksum_share(words, operand.position + stretch.first / kPerWords<T>);
  return words;
}

template <class W, class T>
DICTCOMM_ELEMENTWISE Lanes<W, T> combine_lanes(Op op, Lanes<W, T> left, const Lanes<W, T>& right) {
  if (op == Op::sum || op == Op::mean) {  // apart, so that the common case has no branch for each element
    for (unsigned lane = 0; lane < kLanes<T>; ++lane) left.at[lane] = combine<Op::sum>(left.at[lane], right.at[lane]);
  } else {
    for (unsigned lane = 0; lane < kLanes<T>; ++lane) left.at[lane] = combine(op, left.at[lane], right.at[lane]);
  }
  return left;
}

/// `given(k, operand)` has the elements of an operand that is not wide.
template <class W, class T, class Given>
DICTCOMM_ELEMENTWISE Lanes<W, T> fold_operands(const ReduceTask& task, Stretch stretch, Given given) {
  Lanes<W, T> waiting[ReduceTask::kMaxTreeDepth];
  int depth = 0;
  Lanes<W, T> top{};
  for (std::uint32_t k = 0; k < task.operand_count; ++k) {
    const Operand operand = task.operands[k];
    Lanes<W, T> left = top;
    if (operand.is_wide) {
      const W* const wide = reinterpret_cast<const W*>(operand.elements) + stretch.first;
      for (unsigned lane = 0; lane < kLanes<T>; ++lane) top.at[lane] = lane < stretch.count ? wide[lane] : W{};
    } else {
      const Lanes<T, T> elements = given(k, operand);
      for (unsigned lane = 0; lane < kLanes<T>; ++lane) top.at[lane] = widen<W>(elements.at[lane], operand.weight);
    }
    if (operand.merges == 0 && k != 0) waiting[depth++] = left;
    for (std::uint32_t merge = 0; merge < operand.merges; ++merge) {
      if (merge != 0) left = waiting[--depth];
      top = combine_lanes(task.recipe.op, left, top);
    }
  }
  return task.add_zero ? combine_lanes(task.recipe.op, top, Lanes<W, T>{}) : top;
}

/// For an element whose result is not finite.
template <class T>
DICTCOMM_ELEMENTWISE void note_sources(const ReduceTask& task, std::uint64_t i) {
  if (task.gate != nullptr && is_finite(reinterpret_cast<const T*>(task.gate)[i])) return;
  for (std::uint32_t k = 0; k < task.operand_count; ++k) {
    const Operand& operand = task.operands[k];
    if (!operand.is_wide && !is_finite(reinterpret_cast<const T*>(operand.elements)[i])) task.found[k] = 1;
  }
}

template <class Out, class T>
DICTCOMM_ELEMENTWISE void store_lanes(std::byte* output, Stretch stretch, const Lanes<Out, T>& results) {
  output += stretch.first * sizeof(Out);
  if constexpr (sizeof results == sizeof(Words) && kLanes<T> != 1) {
    store_words(output, cast_bits<Words>(results), stretch.count * sizeof(Out));
  } else {
    for (unsigned lane = 0; lane < kLanes<T>; ++lane) {
      if (lane < stretch.count) reinterpret_cast<Out*>(output)[lane] = results.at[lane];
    }
  }
}

/// Lanes beyond the stretch hold what zeros come to, which fits any type.
template <class Out, class W, class T>
DICTCOMM_ELEMENTWISE void store_results(const ReduceTask& task, Stretch stretch, const Lanes<W, T>& wide) {
  Lanes<Out, T> results;
  for (unsigned lane = 0; lane < kLanes<T>; ++lane) {
    const W value = wide.at[lane];
    if constexpr (kIsExact<Out>) {
      if (!fits<Out>(value)) task.found[task.operand_count] = 1;
      results.at[lane] = narrow<Out>(value);
    } else {
      results.at[lane] = task.denominator == 1 ? narrow<Out>(value) : narrow<Out>(divide(value, task.denominator));
    }
  }
  store_lanes(task.output, stretch, results);
}

template <class W, class T, class Given>
DICTCOMM_ELEMENTWISE void reduce_lanes(const ReduceTask& task, Stretch stretch, Given given) {
  const Lanes<W, T> wide = fold_operands<W, T>(task, stretch, given);
  unsigned non_finite = 0;
  for (unsigned lane = 0; lane < kLanes<T>; ++lane) non_finite |= is_finite(wide.at[lane]) ? 0 : 1U << lane;
  for (unsigned lane = 0; non_finite >> lane != 0 && lane < stretch.count; ++lane) {
    if ((non_finite >> lane & 1) != 0) note_sources<T>(task, stretch.first + lane);
  }
  if (task.output == nullptr) return;
  // A recipe's output is its input's dtype, or else the one that goes with its operation.
  if (task.stays_wide) {
    store_lanes(task.output, stretch, wide);
  } else if (task.recipe.output == task.recipe.input) {
    if constexpr (kNarrowsTo<W, T>) store_results<T>(task, stretch, wide);
  } else if constexpr (std::is_same_v<W, std::uint8_t>) {
    store_results<Truth>(task, stretch, wide);
  } else if constexpr (kIsExact<W>) {
    task.recipe.op == Op::mean ? store_results<double>(task, stretch, wide)
                               : store_results<std::int64_t>(task, stretch, wide);
  } else if constexpr (kIsExact<T>) {
    store_results<double>(task, stretch, wide);
  }
}

/// For a type with one lane. `held` has room for a Words of each operand.
template <class W, class T>
DICTCOMM_ELEMENTWISE void reduce_one_by_one(const ReduceTask& task, Stretch stretch, Words* held,
                                            std::uint64_t& share) {
  for (std::uint32_t k = 0; k < task.operand_count; ++k) {
    if (!task.operands[k].is_wide) held[k] = load_checked<T>(task.operands[k], stretch, share);
  }
  for (unsigned i = 0; i < stretch.count; ++i) {
    reduce_lanes<W, T>(task, {stretch.first + i, 1}, [held, i](std::uint32_t k, const Operand& /*operand*/) {
      Lanes<T, T> element;
      memcpy(&element, reinterpret_cast<const std::byte*>(held + k) + i * sizeof(T), sizeof(T));
      return element;
    });
  }
}

/// W is the task's wide type. Gives the thread's share of the checksum.
template <class W>
DICTCOMM_ELEMENTWISE std::uint64_t run_reduce(const ReduceTask& task, unsigned thread, unsigned threads) {
  std::uint64_t share = 0;
  [[maybe_unused]] Words held[ReduceTask::kMaxOperands];
  with_element_type(task.recipe.input, [&]<class T>(T /*zero*/) {
    for (unsigned at = thread * kPerWords<T>; kWidensTo<T, W> && at < task.count; at += threads * kPerWords<T>) {
      [[maybe_unused]] const Stretch stretch{task.first + at,
                                             task.count - at < kPerWords<T> ? task.count - at : kPerWords<T>};
      if constexpr (kWidensTo<T, W> && kLanes<T> == kPerWords<T>) {
        reduce_lanes<W, T>(task, stretch, [&](std::uint32_t /*k*/, const Operand& operand) {
          return cast_bits<Lanes<T, T>>(load_checked<T>(operand, stretch, share));
        });
      } else if constexpr (kWidensTo<T, W>) {
        reduce_one_by_one<W, T>(task, stretch, held, share);
      }
    }
  });
  return share;
}

}  // namespace dictcomm::detail
