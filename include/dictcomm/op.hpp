#pragma once
#include <string_view>

namespace dictcomm {

enum class Op { sum, mean, min, max, product, any, all };

constexpr std::string_view name(Op op) {
  constexpr std::string_view kNames[] = {"sum", "mean", "min", "max", "product", "any", "all"};
  return kNames[static_cast<int>(op)];
}

}  // namespace dictcomm
