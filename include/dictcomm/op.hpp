#pragma once
#include <string_view>

namespace dictcomm {

/// The last three are for integers and bools.
enum class Op { sum, mean, min, max, product, any, all, bit_and, bit_or, bit_xor };

constexpr std::string_view name(Op op) {
  constexpr std::string_view kNames[] = {"sum", "mean", "min",     "max",    "product",
                                         "any", "all",  "bit_and", "bit_or", "bit_xor"};
  return kNames[static_cast<int>(op)];
}

}  // namespace dictcomm
