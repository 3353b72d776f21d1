// Launchers nest, and each leaves its variables to all that it starts. The process tree tells who set which.
#pragma once
#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace dictcomm::detail {

/// This process, its parent, and so on, as far as /proc shows them.
class Ancestry {
 public:
  Ancestry();

  /// How many of them, from this one up, were started with these variables as they are now. It is 0 for variables that
  /// this process has set itself, and the smaller the later they were set. Null names are passed over.
  std::size_t age(std::initializer_list<const char*> variables) const;
  /// The name of the program that handed this variable down without having been given it. Empty if unknown.
  std::string_view setter(const char* variable) const;
  /// The nearest that runs the program of this name, or 0.
  pid_t find(std::string_view name) const;

 private:
  struct Process {
    pid_t id;
    std::string name;
    std::string environment;  // as at its start, with a zero byte before each entry; empty if it is another user's
  };
  std::vector<Process> processes_;
};

enum class LauncherKind { torchrun, mpirun, srun, script };

/// What one launcher's variables say about this process.
struct Claim {
  std::ptrdiff_t launcher;  ///< its place among those that are known
  std::string text;         ///< such as "srun (SLURM_PROCID=4, SLURM_STEP_NUM_TASKS=5)"
  LauncherKind kind;
  std::optional<std::uint64_t> rank;
  std::optional<std::uint64_t> size;
  bool is_alone_on_host;
  std::size_t age;  ///< see Ancestry

  bool agrees_with(const Claim& other) const {
    return rank == other.rank && (size == other.size || !size || !other.size);
  }
};

/// The inner launcher's claim, and the first where several say the same. Throws `bootstrap`, showing
/// both, if two differ and either may be the inner one.
const Claim& innermost(std::span<const Claim> claims);

}  // namespace dictcomm::detail
