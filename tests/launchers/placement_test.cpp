// What is worked out from launchers' variables, for jobs of more hosts than launch.sh can start.
#include <gtest/gtest.h>

#include <dictcomm/error.hpp>

#include "tests/bootstrap/child.hpp"
#include "transports/bootstrap/host.hpp"
#include "transports/bootstrap/launchers.hpp"
#include "transports/bootstrap/pmix.hpp"

namespace dictcomm::detail {
namespace {

using test_process::Variables;

// Rank 3 of a step on three hosts, but for `changes`. "POINT TOKEN", "PMIx" or the error.
std::string in_step(Variables changes, const Config& config = {}) {
  changes.insert({{"SLURM_PROCID", "3"},
                  {"SLURM_NODEID", "1"},
                  {"SLURM_STEP_NUM_TASKS", "5"},
                  {"SLURM_STEP_TASKS_PER_NODE", "2(x2),1"},
                  {"SLURM_STEP_NODELIST", "gpu[07-09]"},
                  {"SLURM_JOB_ID", "100"},
                  {"SLURM_STEP_ID", "2"},
                  {"SLURM_STEP_LAUNCHER_PORT", "4711"}});
  test_process::use_variables(changes);
  std::string outcome;
  try {
    const Placement found = find_placement(config);
    outcome = found.point ? found.point->text() + " " + found.token : "";
    if (found.carrier == Carrier::pmix) outcome += "PMIx";
  } catch (const Error& error) {
    outcome = error.what();
  }
  test_process::use_variables({});
  return outcome;
}

TEST(SlurmStep, MeetsOnItsFirstHost) {
  const std::pair<const char*, std::string> lists[] = {
      {"gpu[07-09]", "gpu07"}, {"a,b[1-2]", "a"}, {"gpu-[3,5]-ib,x", "gpu-3-ib"}, {"r[1-2]n[10]", "r1n10"}};
  for (const auto& [list, host] : lists) {
    EXPECT_EQ(in_step({{"SLURM_STEP_NODELIST", list}}), host + ":26102 slurm-100.2-4711");
  }
  EXPECT_EQ(in_step({{"SLURM_PROCID", "0"}, {"SLURM_NODEID", "0"}}),
            MeetingPoint({any_host_address(), 26102}).text() + " slurm-100.2-4711");
  EXPECT_EQ(in_step({{"SLURM_STEP_ID", "3"}}, {.token = "own"}), "gpu07:26103 own");
  EXPECT_EQ(in_step({{"MASTER_ADDR", "gpu07"}, {"MASTER_PORT", "29500"}}), in_step({}));
  EXPECT_EQ(in_step({{"PMI_RANK", "3"}, {"PMI_SIZE", "5"}}), in_step({}));
}

TEST(SlurmStep, SaysWhatToSetWhereRankZeroCannotBeFound) {
  EXPECT_CONTAINS(in_step({{"SLURM_STEP_NODELIST", "gpu[07"}}), "set DICTCOMM_RENDEZVOUS");
  EXPECT_CONTAINS(in_step({{"SLURM_PROCID", "0"}}), "started it elsewhere; set DICTCOMM_RENDEZVOUS");
}

TEST(SlurmStep, UsesPmixOnlyBetweenHostsAndWithNoMeetingPointGiven) {
  EXPECT_EQ(in_step({{"PMIX_NAMESPACE", "job"}}), pmix::is_built() ? "PMIx" : in_step({}));
  EXPECT_EQ(in_step({{"PMIX_NAMESPACE", "job"}}, {.rendezvous = "a:1"}), "a:1 ");
  EXPECT_CONTAINS(in_step({{"PMIX_NAMESPACE", "job"}, {"SLURM_STEP_TASKS_PER_NODE", "5"}}), "@dictcomm-");
}

TEST(SlurmStep, ThatOnlyCarriesAnotherLaunchersDaemonsIsNotTheJob) {
  EXPECT_CONTAINS(in_step({{"PMI_RANK", "3"}, {"PMI_SIZE", "5"}, {"MPI_LOCALNRANKS", "2"}}), "under a PMI launcher");
  const std::string open_mpi =
      in_step({{"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "6"}, {"PMIX_NAMESPACE", "job"}});
  EXPECT_CONTAINS(open_mpi, pmix::is_built() ? "PMIx" : "or build dictcomm with PMIx's headers");
}

}  // namespace
}  // namespace dictcomm::detail
