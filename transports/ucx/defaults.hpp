#pragma once
#include <ucp/api/ucp.h>

#include <string>

#include "transports/ucx/ucx_options.hpp"

namespace dictcomm::detail {

/// Sets what dictcomm needs of UCX, where the user has not chosen otherwise. `unwanted` are transports, each with a
/// comma before it.
void set_defaults(ucp_config_t* config, const UcxOptions& options, std::string unwanted);

}  // namespace dictcomm::detail
