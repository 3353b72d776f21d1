#pragma once
#include <cstddef>

#include "base/arithmetic.hpp"
#include "runtime/collectives/reduce/fused_sum.hpp"

namespace dictcomm::detail {

/// The loops of one Recipe over `count` host elements, in the widest vector instructions that this processor has.
/// An output may be exactly one of the inputs.
struct Kernels {
  std::size_t wide_size;
  bool input_is_wide;  ///< so that widening with weight 1 can be skipped
  void (*widen)(const void* input, void* wide, std::size_t count, double weight);
  void (*combine)(const void* left, const void* right, void* wide, std::size_t count);
  bool (*all_finite)(const void* wide, std::size_t count);
  /// Divides by `denominator` and narrows. False if some integer does not fit.
  bool (*finish)(const void* wide, void* output, std::size_t count, double denominator);
  FusedSum fused_sum;  ///< or null
};

const Kernels& kernels_for(const Recipe& recipe);

/// For an eager tensor that is combined along the tree, before the ranks know each other's weights.
inline const Kernels& eager_kernels(DType dtype, Op op) { return kernels_for(recipe_for(dtype, op, false, false)); }

bool all_finite(DType dtype, const void* elements, std::size_t count);

/// Keeps the default rounding and subnormals while it lives. Trainers often switch flush-to-zero on.
class StrictFloats {
 public:
  StrictFloats();
  StrictFloats(const StrictFloats&) = delete;
  StrictFloats& operator=(const StrictFloats&) = delete;
  ~StrictFloats();

 private:
  std::uint64_t callers_;
};

}  // namespace dictcomm::detail
