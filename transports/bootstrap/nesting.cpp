#include "transports/bootstrap/nesting.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include <dictcomm/error.hpp>

namespace dictcomm::detail {
namespace {

// Where the process tree does not tell, these nestings are the only ones of their two launchers that make sense.
bool is_plainly_inside(const Claim& inner, const Claim& outer) {
  switch (inner.kind) {
    case LauncherKind::torchrun:
      return outer.kind != LauncherKind::torchrun;
    case LauncherKind::mpirun:
      return outer.kind == LauncherKind::srun;
    case LauncherKind::script:
      return outer.is_alone_on_host && outer.size < inner.size;
    case LauncherKind::srun:
      break;
  }
  return false;
}

}  // namespace

std::size_t innermost(std::span<const Claim> claims) {
  // Variables that the program has set itself prove nothing: they may be meant for a torch group of its own.
  std::size_t youngest = SIZE_MAX;
  for (const Claim& claim : claims) youngest = claim.age == 0 ? youngest : std::min(youngest, claim.age);
  const auto is_young = [youngest](const Claim& claim) { return claim.age <= youngest; };

  std::vector<const Claim*> left;
  for (const Claim& claim : claims) {
    const auto is_inside = [&](const Claim& other) { return is_young(other) && is_plainly_inside(other, claim); };
    if (is_young(claim) && std::ranges::none_of(claims, is_inside)) left.push_back(&claim);
  }
  const Claim& first = *left.at(0);
  for (const Claim* other : left) {
    if (other->agrees_with(first)) continue;
    throw Error(Errc::bootstrap,
                fmt::format("this process has the variables of both {} and {}, and cannot tell which is the inner "
                            "launcher; unset those of the outer one, or set DICTCOMM_RANK and DICTCOMM_SIZE",
                            first.text, other->text));
  }
  return static_cast<std::size_t>(&first - claims.data());
}

}  // namespace dictcomm::detail
