#pragma once
#include <cstddef>
#include <span>
#include <string>

namespace dictcomm::detail {

/// "rank 3" or "ranks 0-2, 5", from ascending ranks.
inline std::string rank_list(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += (first == 0 ? "" : ", ") + std::to_string(ranks[first]);
    if (last != first) text += "-" + std::to_string(ranks[last]);
  }
  return text;
}

}  // namespace dictcomm::detail
