#pragma once
// The errors of a reduction that only the ranks together can find. All ranks call each of these, which asks them for
// the details and then throws.
#include "runtime/collectives/reduce/outcome.hpp"
#include "runtime/core/call.hpp"

namespace dictcomm::detail {

[[noreturn]] void reject_mismatch(Call& call, const Plan& plan, const Outcome& outcome, const Leaves& leaves);
[[noreturn]] void reject_incomplete(Call& call, const Outcome& outcome, const Leaves& leaves);
[[noreturn]] void reject_size(Call& call, const Outcome& outcome);
[[noreturn]] void reject_overflow(Call& call, const Outcome& outcome, const Leaves& leaves, std::uint32_t field);

}  // namespace dictcomm::detail
