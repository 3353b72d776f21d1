#include "transports/bootstrap/launchers.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include <dictcomm/error.hpp>

#include "transports/bootstrap/messages.hpp"
#include "transports/bootstrap/pmix.hpp"
#include "transports/bootstrap/variables.hpp"
#include "transports/host.hpp"

namespace dictcomm::detail {
namespace {

[[noreturn]] void fail(const std::string& message) { throw Error(Errc::bootstrap, message); }

bool is_set(const char* name) { return !variable(name).empty(); }

// A value, and the field or variable that it came from.
struct Given {
  std::string text{};
  const char* source = nullptr;

  explicit operator bool() const { return !text.empty(); }
  Given or_variable(const char* name) const { return *this || name == nullptr ? *this : Given{variable(name), name}; }

  int number(int least, int most) const {
    const auto value = parse_count(text);
    if (value && *value >= static_cast<std::uint64_t>(least) && *value <= static_cast<std::uint64_t>(most)) {
      return static_cast<int>(*value);
    }
    fail(fmt::format("{} is \"{}\", but must be a whole number from {} to {}", source, text, least, most));
  }
};

Given from_field(std::optional<int> value, const char* field) { return {value ? std::to_string(*value) : "", field}; }

// The namespace holds mpirun's process id or a hash of it, which two jobs can share. Their servers' ports differ.
std::string open_mpi_job() {
  const std::string job = variable("PMIX_NAMESPACE");
  const std::string server = variable("PMIX_SERVER_URI2");
  return job.empty() ? "" : fmt::format("{}-{}", job, server.substr(server.rfind(':') + 1));
}

// One job at a time has a given MASTER_PORT on a host. Restarted workers must not meet those they replace.
std::string master_port_job() {
  const std::string port = variable("MASTER_PORT");
  return port.empty() ? "" : fmt::format("port-{}-{}", port, variable("TORCHELASTIC_RESTART_COUNT"));
}

// MPICH names its jobs only over PMI_FD, which a process can use once and which is left for MPI_Init. But it starts
// the ranks of a host from one proxy, perhaps through scripts.
std::string hydra_job() {
  constexpr int kMostAncestors = 64;
  pid_t pid = getppid();
  for (int step = 0; step < kMostAncestors && pid > 0; ++step) {
    std::string line;  // "PID (NAME) STATE PARENT ..."
    if (!std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line)) break;
    if (line.find(" (hydra_pmi_proxy) ") != std::string::npos) {
      struct stat pids {};  // containers that share a network each count their processes from 1
      stat("/proc/self/ns/pid", &pids);
      return fmt::format("hydra-{}-{}", pids.st_ino, pid);
    }
    char state = 0;
    if (!(std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> pid)) break;
  }
  return "";
}

std::string slurm_job() {
  const std::string job = variable("SLURM_JOB_ID");
  const std::string step = variable("SLURM_STEP_ID");
  if (job.empty() || step.empty()) return "";
  return fmt::format("slurm-{}.{}-{}", job, step, variable("SLURM_STEP_LAUNCHER_PORT"));
}

// Of a list such as "gpu[07-09,12]-ib,login".
std::string first_slurm_host(std::string_view list) {
  std::string host;
  while (!list.empty() && list.front() != ',') {
    if (list.front() == '[') {
      const std::size_t end = list.find(']');
      if (end == std::string_view::npos) return "";
      host += list.substr(1, list.find_first_of("-,]") - 1);
      list.remove_prefix(end);
    } else {
      host += list.front();
    }
    list.remove_prefix(1);
  }
  return host;
}

// The step's first host, at a port below those that Linux hands out. Should another step have that port, rank 0
// cannot listen, and the token keeps the others out of that step's meeting.
bool place_in_slurm_step(Placement& placement) {
  constexpr std::uint64_t kFirstPort = 20000;
  constexpr std::uint64_t kPorts = 9000;
  constexpr std::uint64_t kPortsPerJob = 61;  // so that the steps of neighbouring jobs differ
  const std::string host = first_slurm_host(variable("SLURM_STEP_NODELIST"));
  const auto job = parse_count(variable("SLURM_JOB_ID"));
  const auto step = parse_count(variable("SLURM_STEP_ID"));
  if (host.empty() || !job || !step) return false;
  if (placement.rank == 0 && parse_count(variable("SLURM_NODEID")).value_or(0) != 0) {
    fail(fmt::format("the other ranks look for rank 0 on {}, but srun started it elsewhere; {}", host, kSetRendezvous));
  }
  // On rank 0's own host, its name may mean a loopback address.
  placement.point = MeetingPoint{placement.rank == 0 ? any_host_address() : host,
                                 static_cast<std::uint16_t>(kFirstPort + (*job * kPortsPerJob + *step) % kPorts)};
  if (placement.token.empty()) placement.token = slurm_job();
  return true;
}

// A batch script has SLURM_PROCID but no step, and a step of one task may be a script that starts the ranks.
bool in_slurm_step() { return is_set("SLURM_STEP_NUM_TASKS") && variable("SLURM_STEP_NUM_TASKS") != "1"; }

// In a process that no launcher started, Open MPI 4's MPI_Init sets PMIX_RANK itself.
bool under_other_pmix() {
  return is_set("PMIX_RANK") && !is_set("SLURM_STEP_NUM_TASKS") && variable("OMPI_MCA_ess") != "singleton";
}

struct Launcher {
  const char* name;
  bool (*detected)();
  const char* rank;
  const char* size;
  const char* local_size = nullptr;
  std::string (*job)() = nullptr;  // a name that no other job on this host has, or nothing
  bool holds_master_port = false;
  bool may_serve_pmix = false;
  bool (*place_between_hosts)(Placement&) = nullptr;
};

// Launchers nest, so the one that is usually innermost comes first.
constexpr Launcher kLaunchers[] = {
    {"torchrun", [] { return is_set("TORCHELASTIC_RUN_ID"); }, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE",
     master_port_job, true},
    {"Open MPI's mpirun", [] { return is_set("OMPI_COMM_WORLD_SIZE"); }, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE", open_mpi_job, false, true},
    // `srun --mpi=pmi2` sets PMI_SIZE too.
    {"a PMI launcher such as MPICH's mpirun",
     [] { return is_set("PMI_SIZE") && (is_set("MPI_LOCALNRANKS") || !in_slurm_step()); }, "PMI_RANK", "PMI_SIZE",
     "MPI_LOCALNRANKS", hydra_job},
    // On one host the tasks per node are a bare number, and on several a list such as "2(x3),1".
    {"srun", in_slurm_step, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", slurm_job, false, true,
     place_in_slurm_step},
    {"a launcher that sets RANK or WORLD_SIZE", [] { return is_set("RANK") || is_set("WORLD_SIZE"); }, "RANK",
     "WORLD_SIZE", "LOCAL_WORLD_SIZE", master_port_job},
    // PMIx gives the size only to its own clients.
    {"a PMIx launcher", under_other_pmix, "PMIX_RANK", nullptr},
};

const Launcher* find_launcher() {
  const auto* found =
      std::find_if(std::begin(kLaunchers), std::end(kLaunchers), [](const Launcher& each) { return each.detected(); });
  return found != std::end(kLaunchers) ? found : nullptr;
}

std::optional<MeetingPoint> local_point(const Launcher& launcher, int size) {
  if (launcher.job == nullptr || parse_count(variable(launcher.local_size)) != size) return std::nullopt;
  const std::string job = launcher.job();
  if (job.empty()) return std::nullopt;
  std::string name = fmt::format("dictcomm-{}-{}", geteuid(), job);
  name.erase(0, name.size() - std::min(name.size(), MeetingPoint::kLongestLocalName));  // jobs differ at the end
  return MeetingPoint{name};
}

std::optional<MeetingPoint> master_point() {
  const std::string host = variable("MASTER_ADDR");
  const Given port = Given{}.or_variable("MASTER_PORT");
  if (host.empty() || !port) return std::nullopt;
  const std::string bracketed = host.starts_with('[') ? host : "[" + host + "]";
  auto point = parse_meeting_point(fmt::format("{}:{}", bracketed, port.number(1, UINT16_MAX)));
  if (!point) fail(fmt::format("MASTER_ADDR is \"{}\", but must be a host's name or address", host));
  return point;
}

MeetingPoint given_point(const Given& rendezvous) {
  if (auto point = parse_meeting_point(rendezvous.text)) return *point;
  fail(
      fmt::format("{} is \"{}\", but must be host:port, [IPv6 address]:port or @name, with a port from 1 to 65535 "
                  "or a name of up to {} bytes",
                  rendezvous.source, rendezvous.text, MeetingPoint::kLongestLocalName));
}

// MASTER_PORT comes last, since a script that sets it under mpirun or srun usually means it for torch.
void find_point(const Launcher* launcher, Placement& placement) {
  // Ranks that the caller has regrouped must not all turn up at the meeting point of the launcher's whole job.
  const bool whole_job =
      launcher != nullptr && launcher->size != nullptr && parse_count(variable(launcher->size)) == placement.size;
  const bool offers_pmix = whole_job && launcher->may_serve_pmix && is_set("PMIX_NAMESPACE");
  if (whole_job) {
    placement.point = local_point(*launcher, placement.size);
    if (placement.point) return;
    placement.through_pmix = offers_pmix && pmix::is_built();
    if (placement.through_pmix) return;
    if (launcher->place_between_hosts != nullptr && launcher->place_between_hosts(placement)) return;
  }
  if (launcher == nullptr || (whole_job && !launcher->holds_master_port)) placement.point = master_point();
  if (placement.point) return;
  fail(fmt::format("this process is one of {} ranks{}, but has nowhere to meet the others; {}{}", placement.size,
                   launcher != nullptr ? fmt::format(" under {}", launcher->name) : "", kSetRendezvous,
                   offers_pmix ? ", or build dictcomm with PMIx's headers installed" : ""));
}

}  // namespace

Placement find_placement(const Config& config) {
  Given rank = from_field(config.rank, "Config::rank").or_variable("DICTCOMM_RANK");
  Given size = from_field(config.size, "Config::size").or_variable("DICTCOMM_SIZE");
  const Given rendezvous =
      Given{std::string(trim(config.rendezvous)), "Config::rendezvous"}.or_variable("DICTCOMM_RENDEZVOUS");
  const Given token = Given{std::string(trim(config.token)), "Config::token"}.or_variable("DICTCOMM_TOKEN");
  const Launcher* launcher = find_launcher();
  if (!rank && !size && !rendezvous && !config.all_gather_bytes && launcher == nullptr) return {};

  if (launcher != nullptr) {
    rank = rank.or_variable(launcher->rank);
    size = size.or_variable(launcher->size);
  }
  const auto fail_without = [&](const char* what, const Given& given, const char* field) {
    fail(fmt::format("this process {}, but its {} is unknown; set {} or {}",
                     launcher != nullptr ? fmt::format("runs under {}", launcher->name) : "is set up to join a job",
                     what, given.source, field));
  };
  Placement placement;
  if (!size) fail_without("world size", size, "Config::size");
  placement.size = size.number(1, kMostRanks);
  if (!rank && placement.size > 1) fail_without("rank", rank, "Config::rank");
  if (rank) placement.rank = rank.number(0, placement.size - 1);
  if (placement.size == 1 || config.all_gather_bytes) return placement;

  if (token.text.size() > rendezvous::kLongestToken) {
    fail(fmt::format("{} has {} bytes, but may have at most {}", token.source, token.text.size(),
                     rendezvous::kLongestToken));
  }
  placement.token = token.text;
  if (rendezvous) {
    placement.point = given_point(rendezvous);
  } else {
    find_point(launcher, placement);
  }
  return placement;
}

}  // namespace dictcomm::detail
