#pragma once
#include <string>

namespace dictcomm::detail {

struct UcxOptions {
  int ranks = 1;
  bool single_host = false;   ///< keeps UCX off every interface but loopback
  bool cuda_memory = false;   ///< of the thread's current device, in place of host memory
  std::string net_devices{};  ///< as in UCX_NET_DEVICES; empty leaves the choice to UCX
};

}  // namespace dictcomm::detail
