#pragma once
// The tasks of the kernels, one for each block.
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

/// Copies `count` units of 1, 2, 4, 8 or 16 bytes, starting at unit `first`. With a checksum, it copies `count` bytes
/// from the start, and `first` is their position.
struct Move {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  const Layout* layout = nullptr;     ///< null if both sides are contiguous
  std::uint64_t* checksum = nullptr;  ///< pinned
  std::uint64_t first = 0;
  std::uint32_t count = 0;
  std::uint32_t unit = 1;
};

/// The unit of vector loads, and of checksums.
struct alignas(16) Words {
  std::uint64_t low, high;
};

/// The elements of one rank, or of several combined. Operands are listed by rank, and evaluated as a postfix
/// expression.
struct Operand {
  static constexpr std::uint64_t kUnchecked = UINT64_MAX;

  const std::byte* elements = nullptr;
  double weight = 1;
  std::uint64_t position = kUnchecked;  ///< of its first Words, for the checksum
  std::uint32_t merges = 0;             ///< how often to combine the two latest results once this one is pushed
  bool is_wide = false;
};

/// Reduces the elements from `first`, a multiple of 16, up to `first + count`.
struct ReduceTask {
  static constexpr int kMaxTreeDepth = 4;
  static constexpr int kMaxOperands = 1 << kMaxTreeDepth;  ///< the subtrees of one step

  Recipe recipe{};
  const Operand* operands = nullptr;
  std::byte* output = nullptr;  ///< may be an operand's elements; null to look for non-finite values only
  /// With no output: elements of the input's dtype. Only places where these are not finite count.
  const std::byte* gate = nullptr;
  /// Pinned flags, which are only ever set: one for each operand that is a source of a non-finite result, then one
  /// for overflow.
  std::uint8_t* found = nullptr;
  std::uint64_t* checksum = nullptr;  ///< pinned
  double denominator = 1;
  std::uint64_t first = 0;
  std::uint32_t count = 0;
  std::uint32_t operand_count = 0;
  bool add_zero = false;
  bool stays_wide = false;  ///< the output is neither divided nor narrowed
};

}  // namespace dictcomm::detail
