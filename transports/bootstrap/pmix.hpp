// The one thing asked of PMIx: to carry a line of text from rank 0 to the others.
#pragma once
#include <string>

namespace dictcomm::detail::pmix {

/// Whether this build found pmix.h.
bool is_built();

/// Returns rank 0's `text`. Every process of the launcher's job calls it, once. It has no deadline.
/// Throws std::runtime_error.
std::string broadcast(int rank, const std::string& text);

}  // namespace dictcomm::detail::pmix
