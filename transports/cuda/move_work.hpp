#pragma once
// What the kernel that copies does, as a plain function of one task and one thread among `threads`.
#include "transports/cuda/words.hpp"

namespace dictcomm::detail {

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

DICTCOMM_ELEMENTWISE std::uint64_t move_summed(const Move& move, unsigned thread, unsigned threads) {
  constexpr unsigned kWhole = sizeof(Words);
  std::uint64_t share = 0;
  for (unsigned at = thread * kWhole; at < move.count; at += threads * kWhole) {
    const unsigned bytes = move.count - at < kWhole ? move.count - at : kWhole;
    const Words words = load_words(move.from + at, bytes);
    store_words(move.to + at, words, bytes);
    share += checksum_share(words, move.first + at / kWhole);
  }
  return share;
}

/// Gives the thread's share of the checksum.
DICTCOMM_ELEMENTWISE std::uint64_t run_move(const Move& move, unsigned thread, unsigned threads) {
  if (move.checksum != nullptr) return move_summed(move, thread, threads);
  // clang-format off
  switch (move.unit) {
    case 16: move_units<Words>(move, thread, threads); break;
    case 8: move_units<std::uint64_t>(move, thread, threads); break;
    case 4: move_units<std::uint32_t>(move, thread, threads); break;
    case 2: move_units<std::uint16_t>(move, thread, threads); break;
    default: move_units<std::uint8_t>(move, thread, threads);
  }
  // clang-format on
  return 0;
}

}  // namespace dictcomm::detail
