#pragma once
#include "tools/doctor/report.hpp"
#include "transports/cuda/gpu.hpp"
#include "transports/ucx/ucx_options.hpp"

namespace dictcomm::detail::doctor {

/// What this process can learn alone. `gpu` is null if it has none.
RankFacts inspect_machine(Gpu* gpu, const UcxOptions& options);

}  // namespace dictcomm::detail::doctor
