#include <stdexcept>

#include "transports/bootstrap/pmix.hpp"

namespace dictcomm::detail::pmix {

bool is_built() { return false; }

std::string broadcast(int /*rank*/, const std::string& /*text*/) {
  throw std::runtime_error("dictcomm was built without PMIx");
}

}  // namespace dictcomm::detail::pmix
