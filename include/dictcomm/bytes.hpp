#pragma once
#include <cstddef>
#include <vector>

namespace dictcomm {

using Bytes = std::vector<std::byte>;

}  // namespace dictcomm
