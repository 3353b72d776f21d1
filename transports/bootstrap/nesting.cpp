#include "transports/bootstrap/nesting.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include <dictcomm/error.hpp>

#include "base/variables.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kMostAncestors = 64;

std::string contents(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::string_view value_in(std::string_view environment, const char* name) {
  const std::string start = '\0' + std::string(name) + '=';
  const std::size_t at = environment.find(start);
  if (at == std::string_view::npos) return "";
  environment.remove_prefix(at + start.size());
  return trim(environment.substr(0, environment.find('\0')));
}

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

Ancestry::Ancestry() {
  for (std::string folder = "/proc/self"; processes_.size() < kMostAncestors;) {
    const std::string line = contents(folder + "/stat");  // "PID (NAME) STATE PARENT ..."
    const std::size_t open = line.find('(');
    const std::size_t close = line.rfind(')');
    if (open == std::string::npos || close == std::string::npos) break;
    pid_t id = 0;
    pid_t parent = 0;
    char state = 0;
    if (!(std::istringstream(line) >> id) || !(std::istringstream(line.substr(close + 1)) >> state >> parent)) break;
    processes_.push_back({id, line.substr(open + 1, close - open - 1), '\0' + contents(folder + "/environ")});
    folder = fmt::format("/proc/{}", parent);
  }
}

std::size_t Ancestry::age(std::initializer_list<const char*> variables) const {
  const auto differs = [variables](const Process& process) {
    return std::ranges::any_of(variables, [&](const char* name) {
      return name != nullptr && value_in(process.environment, name) != variable(name);
    });
  };
  return static_cast<std::size_t>(std::ranges::find_if(processes_, differs) - processes_.begin());
}

std::string_view Ancestry::setter(const char* variable) const {
  const std::size_t generation = age({variable});
  return generation < processes_.size() ? std::string_view(processes_[generation].name) : "";
}

pid_t Ancestry::find(std::string_view name) const {
  const auto found = std::ranges::find(processes_, name, &Process::name);
  return found != processes_.end() ? found->id : 0;
}

const Claim& innermost(std::span<const Claim> claims) {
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
  return first;
}

}  // namespace dictcomm::detail
