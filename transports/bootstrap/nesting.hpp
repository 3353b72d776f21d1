// Which of several launchers started this process, when one has started another.
#pragma once
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace dictcomm::detail {

enum class LauncherKind { torchrun, mpirun, srun, script };

/// What one launcher's variables say about this process.
struct Claim {
  std::string text;  ///< such as "srun (SLURM_PROCID=4, SLURM_STEP_NUM_TASKS=5)"
  LauncherKind kind;
  std::optional<std::uint64_t> rank;
  std::optional<std::uint64_t> size;
  bool is_alone_on_host;
  std::size_t age;  ///< see Ancestry

  bool agrees_with(const Claim& other) const {
    return rank == other.rank && (size == other.size || !size || !other.size);
  }
};

/// The position of the inner launcher's claim, and of the first where several say the same. Throws `bootstrap`, showing
/// both, if two differ and either may be the inner one.
std::size_t innermost(std::span<const Claim> claims);

}  // namespace dictcomm::detail
