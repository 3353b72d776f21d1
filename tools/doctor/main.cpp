// `dictcomm-doctor`, which `dictcomm doctor` becomes once it has read the flags.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "runtime/connect.hpp"
#include "tools/doctor/advice.hpp"
#include "tools/doctor/examine.hpp"
#include "tools/doctor/output.hpp"
#include "tools/doctor/print.hpp"
#include "transports/bootstrap/launchers.hpp"

namespace dictcomm::detail::doctor {
namespace {

// A training step may take long, but nothing here does.
constexpr std::chrono::seconds kTimeout{60};
// mpirun ends the job when one rank fails, so the others leave rank 0 this long to notice and print.
constexpr std::chrono::seconds kTimeToPrint{1};

/// It must be known even if connecting fails.
bool is_rank_zero() {
  try {
    return find_placement({}).rank == 0;
  } catch (const Error&) {
    for (const char* name : {"DICTCOMM_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
      if (const char* rank = std::getenv(name); rank != nullptr) return std::strtol(rank, nullptr, 10) == 0;
    }
    return true;
  }
}

bool run(bool json) {
  const auto render = [json](const Report& report) { return (json ? as_json : as_text)(report, advise(report)); };
  const bool prints = is_rank_zero();
  if (prints) print_if_stopped(render({.error = "stopped by a signal; if another rank failed, stderr says why"}));
  Config config;
  if (std::getenv("DICTCOMM_TIMEOUT") == nullptr) config.timeout = kTimeout;

  Report report;
  std::optional<Group> group;
  std::optional<Devices> devices;
  bool printed = false;
  try {
    group.emplace(connect_world(config));
    examine(*group, devices.emplace(*group), report);
    printed = true;
    const bool written = !prints || print_report(render(report));
    if (!written) std::perror("dictcomm doctor: cannot write the report");
    group->start(group->world().settings.timeout);
    group->synchronise();  // nobody fails the job before the report is out
    return written && report.is_healthy();
  } catch (const std::exception& error) {
    report.error = error.what();
  }
  devices.reset();
  if (group) group->abandon(Error(Errc::peer_failed, report.error, {group->rank()}));
  if (prints && !printed) {
    print_report(render(report));
  } else {
    std::fprintf(stderr, "dictcomm doctor: %s\n", report.error.c_str());
    std::this_thread::sleep_for(kTimeToPrint);
  }
  return false;
}

}  // namespace
}  // namespace dictcomm::detail::doctor

int main(int argc, char** argv) {
  const bool json = argc == 2 && argv[1] == std::string_view("--json");
  if (argc > 1 && !json) {
    std::fputs("Usage: dictcomm doctor [--json]\n", stderr);
    return 2;
  }
  return dictcomm::detail::doctor::run(json) ? 0 : 1;
}
