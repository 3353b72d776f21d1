#include "transports/bootstrap/launchers.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include <dictcomm/error.hpp>

#include "base/variables.hpp"
#include "transports/bootstrap/host.hpp"
#include "transports/bootstrap/messages.hpp"
#include "transports/bootstrap/nesting.hpp"
#include "transports/bootstrap/pmi.hpp"
#include "transports/bootstrap/pmix.hpp"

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

// MPICH names its jobs only over PMI, which is better left to MPI_Init. But it starts the ranks of a host from one
// proxy, perhaps through scripts.
std::string hydra_job() {
  const pid_t proxy = Ancestry().find("hydra_pmi_proxy");
  struct stat pids {};  // containers that share a network each count their processes from 1
  stat("/proc/self/ns/pid", &pids);
  return proxy == 0 ? "" : fmt::format("hydra-{}-{}", pids.st_ino, proxy);
}

Given size_from_pmi_port() {
  try {
    return {std::to_string(pmi::world_size()), "the size that PMI gave"};
  } catch (const std::runtime_error& error) {
    fail(
        fmt::format("this process runs under mpiexec -pmi-port, and cannot ask it for the world size: {}; leave out "
                    "that flag, set DICTCOMM_SIZE, or use connect(MPI_Comm)",
                    error.what()));
  }
}

std::string slurm_job() {
  const std::string job = variable("SLURM_JOB_ID");
  const std::string step = variable("SLURM_STEP_ID");
  if (job.empty() || step.empty()) return "";
  return fmt::format("slurm-{}.{}-{}", job, step, variable("SLURM_STEP_LAUNCHER_PORT"));
}

// The step's first host, at a port below those that Linux hands out. Should another step have that port, rank 0
// cannot listen, and the token keeps the others out of that step's meeting.
bool place_in_slurm_step(Placement& placement) {
  constexpr std::uint64_t kFirstPort = 20000;
  constexpr std::uint64_t kPorts = 9000;
  constexpr std::uint64_t kPortsPerJob = 61;  // so that the steps of neighbouring jobs differ
  const std::string host = first_host(variable("SLURM_STEP_NODELIST"));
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

bool under_torchrun() { return is_set("TORCHELASTIC_RUN_ID"); }

// A batch script has SLURM_PROCID but no step, and a step of one task may be a script that starts the ranks.
bool in_slurm_step() { return is_set("SLURM_STEP_NUM_TASKS") && variable("SLURM_STEP_NUM_TASKS") != "1"; }

// In a process that no launcher started, Open MPI 4's MPI_Init sets PMIX_RANK itself.
bool under_other_pmix() {
  return is_set("PMIX_RANK") && !is_set("SLURM_STEP_NUM_TASKS") && variable("OMPI_MCA_ess") != "singleton";
}

struct Launcher {
  const char* name;
  LauncherKind kind;
  bool (*detected)();
  const char* rank;
  const char* size = nullptr;
  Given (*ask_size)() = nullptr;  // where no variable has it
  const char* local_size = nullptr;
  const char* run = nullptr;       // a further variable that tells one of its jobs from another
  std::string (*job)() = nullptr;  // a name that no other job on this host has, or nothing
  Carrier may_serve = Carrier::none;
  bool (*place_between_hosts)(Placement&) = nullptr;
};

// Of launchers that give the same rank and size, the first counts.
constexpr Launcher kLaunchers[] = {
    {.name = "torchrun",
     .kind = LauncherKind::torchrun,
     .detected = under_torchrun,
     .rank = "RANK",
     .size = "WORLD_SIZE",
     .local_size = "LOCAL_WORLD_SIZE",
     .run = "TORCHELASTIC_RUN_ID",
     .job = master_port_job},
    {.name = "Open MPI's mpirun",
     .kind = LauncherKind::mpirun,
     .detected = [] { return is_set("OMPI_COMM_WORLD_SIZE"); },
     .rank = "OMPI_COMM_WORLD_RANK",
     .size = "OMPI_COMM_WORLD_SIZE",
     .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
     .job = open_mpi_job,
     .may_serve = Carrier::pmix},
    // `srun --mpi=pmi2` sets PMI_SIZE too.
    {.name = "a PMI launcher such as MPICH's mpirun",
     .kind = LauncherKind::mpirun,
     .detected = [] { return is_set("PMI_SIZE") && (is_set("MPI_LOCALNRANKS") || !in_slurm_step()); },
     .rank = "PMI_RANK",
     .size = "PMI_SIZE",
     .local_size = "MPI_LOCALNRANKS",
     .job = hydra_job,
     .may_serve = Carrier::pmi},
    {.name = "MPICH's mpiexec -pmi-port",
     .kind = LauncherKind::mpirun,
     .detected = [] { return is_set("PMI_PORT") && is_set("PMI_ID"); },
     .rank = "PMI_ID",
     .ask_size = size_from_pmi_port,
     .local_size = "MPI_LOCALNRANKS",
     .run = "PMI_PORT",
     .job = hydra_job,
     .may_serve = Carrier::pmi},
    // On one host the tasks per node are a bare number, and on several a list such as "2(x3),1".
    {.name = "srun",
     .kind = LauncherKind::srun,
     .detected = in_slurm_step,
     .rank = "SLURM_PROCID",
     .size = "SLURM_STEP_NUM_TASKS",
     .local_size = "SLURM_STEP_TASKS_PER_NODE",
     .job = slurm_job,
     .may_serve = Carrier::pmix,
     .place_between_hosts = place_in_slurm_step},
    {.name = "a launcher that sets RANK or WORLD_SIZE",
     .kind = LauncherKind::script,
     .detected = [] { return (is_set("RANK") || is_set("WORLD_SIZE")) && !under_torchrun(); },
     .rank = "RANK",
     .size = "WORLD_SIZE",
     .local_size = "LOCAL_WORLD_SIZE",
     .job = master_port_job},
    // PMIx gives the size only to its own clients.
    {.name = "a PMIx launcher", .kind = LauncherKind::mpirun, .detected = under_other_pmix, .rank = "PMIX_RANK"},
};

std::optional<std::uint64_t> count_in(const char* name) {
  return name != nullptr ? parse_count(variable(name)) : std::nullopt;
}

/// The launchers that this process is under.
class Nest {
 public:
  Nest() {
    for (const Launcher& launcher : kLaunchers) {
      if (!launcher.detected()) continue;
      if (first_ == nullptr) first_ = &launcher;
      const bool has_size = launcher.size != nullptr ? is_set(launcher.size) : launcher.ask_size != nullptr;
      if (is_set(launcher.rank) && has_size) add(launcher);
    }
  }

  bool empty() const { return first_ == nullptr; }

  /// The field, else its variable. But what `dictcomm run` has set is not meant for a launcher that it has started.
  Given setting(const Given& field, const char* name) const {
    const auto is_inside = [&](const Claim& claim) {
      const bool starts_no_ranks = claim.kind == LauncherKind::script && claim.size == 1;
      return !starts_no_ranks && claim.age != 0 && claim.age < ancestry_.age({name});
    };
    const bool is_stale = ancestry_.setter(name) == "dictcomm" && std::ranges::any_of(claims_, is_inside);
    return is_stale ? field : field.or_variable(name);
  }

  /// The innermost, or the one that a given rank and size point to. Null if there is none.
  const Launcher* choose(const Given& rank, const Given& size) const {
    const auto is_meant = [&](const Claim& claim) {
      return rank && size && claim.rank == parse_count(rank.text) && claim.size == parse_count(size.text);
    };
    std::vector<Claim> meant;
    std::ranges::copy_if(claims_, std::back_inserter(meant), is_meant);
    return claims_.empty() ? first_ : &kLaunchers[innermost(meant.empty() ? claims_ : meant).launcher];
  }

  /// Such as "srun (SLURM_PROCID=4, SLURM_STEP_NUM_TASKS=5)"; empty if no launcher has started several ranks.
  std::string larger_job() const {
    const auto larger =
        std::ranges::find_if(claims_, [](const Claim& claim) { return claim.size > 1 || claim.rank > 0; });
    return larger != claims_.end() ? larger->text : "";
  }

 private:
  void add(const Launcher& launcher) {
    const char* second = launcher.size != nullptr ? launcher.size : launcher.run;
    const std::string local_size = variable(launcher.local_size);
    const Claim claim{&launcher - kLaunchers,
                      fmt::format("{} ({}={}, {}={})", launcher.name, launcher.rank, variable(launcher.rank), second,
                                  variable(second)),
                      launcher.kind,
                      count_in(launcher.rank),
                      count_in(launcher.size),
                      count_in(launcher.size) == 1 || local_size == "1" ||
                          (local_size.starts_with("1(x") && local_size.ends_with(')')),
                      ancestry_.age({launcher.rank, launcher.size, launcher.run})};
    // A script that only copies another launcher's numbers has no meeting point to offer.
    if (launcher.kind == LauncherKind::script && !(is_set("MASTER_ADDR") && is_set("MASTER_PORT")) &&
        std::ranges::any_of(claims_, [&](const Claim& other) { return other.agrees_with(claim); })) {
      return;
    }
    claims_.push_back(claim);
  }

  Ancestry ancestry_;
  const Launcher* first_ = nullptr;  // even if it lacks a rank or a size, and so makes no claim
  std::vector<Claim> claims_;
};

std::optional<MeetingPoint> local_point(const Launcher& launcher, int size) {
  if (launcher.job == nullptr || count_in(launcher.local_size) != size) return std::nullopt;
  const std::string job = launcher.job();
  if (job.empty()) return std::nullopt;
  std::string name = fmt::format("dictcomm-{}-{}", geteuid(), job);
  name.erase(0, name.size() - std::min(name.size(), MeetingPoint::kLongestLocalName));  // jobs differ at the end
  return MeetingPoint{name};
}

bool place_at_master(Placement& placement) {
  // Above the ports that Linux hands out. As the first is no multiple of their number, no port is its own spare.
  constexpr int kFirstSpare = 61000;
  constexpr int kSpares = 65536 - kFirstSpare;
  // Ranks that one script starts on one host have met by then, and their job was never open to the network.
  constexpr std::chrono::milliseconds kLoopbackOnly{2000};

  const std::string host = variable("MASTER_ADDR");
  const Given port = Given{}.or_variable("MASTER_PORT");
  if (host.empty() || !port) return false;
  const std::string bracketed = host.starts_with('[') ? host : "[" + host + "]";
  placement.point = parse_meeting_point(fmt::format("{}:{}", bracketed, port.number(1, UINT16_MAX)));
  if (!placement.point) fail(fmt::format("MASTER_ADDR is \"{}\", but must be a host's name or address", host));
  const bool spans_hosts = is_set("LOCAL_WORLD_SIZE") && count_in("LOCAL_WORLD_SIZE") != placement.size;
  placement.leeway = {static_cast<std::uint16_t>(kFirstSpare + placement.point->port % kSpares), under_torchrun(),
                      spans_hosts ? std::chrono::milliseconds(0) : kLoopbackOnly};
  return true;
}

MeetingPoint given_point(const Given& rendezvous) {
  if (auto point = parse_meeting_point(rendezvous.text)) return *point;
  fail(
      fmt::format("{} is \"{}\", but must be host:port, [IPv6 address]:port or @name, with a port from 1 to 65535 "
                  "or a name of up to {} bytes",
                  rendezvous.source, rendezvous.text, MeetingPoint::kLongestLocalName));
}

// MASTER_PORT comes late, since a script that sets it under mpirun or srun usually means it for torch. Only PMI comes
// later, as it changes how the launcher treats this process.
void find_point(const Launcher* launcher, Placement& placement) {
  // Ranks that the caller has regrouped must not all turn up at the meeting point of the launcher's whole job.
  const bool whole_job =
      launcher != nullptr && (launcher->ask_size != nullptr ? count_in(launcher->rank) == placement.rank
                                                            : count_in(launcher->size) == placement.size);
  const bool offers_pmix = whole_job && launcher->may_serve == Carrier::pmix && is_set("PMIX_NAMESPACE");
  if (whole_job) {
    placement.point = local_point(*launcher, placement.size);
    if (placement.point) return;
    if (offers_pmix && pmix::is_built()) {
      placement.carrier = Carrier::pmix;
      return;
    }
    if (launcher->place_between_hosts != nullptr && launcher->place_between_hosts(placement)) return;
  }
  if ((launcher == nullptr || whole_job) && place_at_master(placement)) return;
  if (whole_job && launcher->may_serve == Carrier::pmi && pmi::is_offered()) {
    placement.carrier = Carrier::pmi;
    return;
  }
  fail(fmt::format("this process is one of {} ranks{}, but has nowhere to meet the others; {}{}", placement.size,
                   launcher != nullptr ? fmt::format(" under {}", launcher->name) : "", kSetRendezvous,
                   offers_pmix ? ", or build dictcomm with PMIx's headers installed" : ""));
}

}  // namespace

Placement find_placement(const Config& config) {
  const Nest nest;
  Given rank = nest.setting(from_field(config.rank, "Config::rank"), "DICTCOMM_RANK");
  Given size = nest.setting(from_field(config.size, "Config::size"), "DICTCOMM_SIZE");
  const Given rendezvous =
      nest.setting({std::string(trim(config.rendezvous)), "Config::rendezvous"}, "DICTCOMM_RENDEZVOUS");
  const Given token = nest.setting({std::string(trim(config.token)), "Config::token"}, "DICTCOMM_TOKEN");
  if (!rank && !size && !rendezvous && !config.all_gather_bytes && nest.empty()) return {};

  const bool is_all_given = rank && size && (rendezvous || config.all_gather_bytes || parse_count(size.text) == 1);
  const Launcher* launcher = is_all_given ? nullptr : nest.choose(rank, size);
  if (launcher != nullptr) {
    rank = rank.or_variable(launcher->rank);
    size = !size && launcher->ask_size != nullptr ? launcher->ask_size() : size.or_variable(launcher->size);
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
  if (placement.size == 1 && launcher != nullptr && launcher->kind == LauncherKind::script &&
      size.source == launcher->size && !nest.larger_job().empty()) {
    placement.warning = fmt::format(
        "connect: WORLD_SIZE=1 makes this process a world of one, though it runs under {}; unset RANK and WORLD_SIZE "
        "to join that job, or set DICTCOMM_SIZE=1 to stay alone",
        nest.larger_job());
  }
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
