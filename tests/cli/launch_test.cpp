// A real all_reduce, started in each way that a job can be.
#include <gtest/gtest.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <deque>

#include "tests/bootstrap/child.hpp"

namespace dictcomm::test_process {
namespace {

std::function<std::string()> launch(const Words& command, Variables variables = {}) {
  variables.insert({{"DICTCOMM_TIMEOUT", "45s"},
                    {"UCX_NET_DEVICES", "lo"},
                    {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                    {"OMPI_MCA_pml", "ob1"},
                    {"OMPI_MCA_btl", "self,vader"},
                    // Open MPI 4, then 5
                    {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
                    {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"}});
  return program(command, variables);
}

// MPI keeps memory until the process ends.
Variables without_leak_check() { return {{"LSAN_OPTIONS", "detect_leaks=0"}}; }

std::string line(int rank, int size, int sum) {
  return "rank " + std::to_string(rank) + " of " + std::to_string(size) + ": sum " + std::to_string(sum) + ", others " +
         std::to_string(size - 1) + "\n";
}

void expect_sum(Child& job, int size, int sum) {
  for (int rank = 0; rank < size; ++rank) EXPECT_CONTAINS(job.output(), line(rank, size, sum));
  EXPECT_EQ(job.exit_code(), 0) << job.output();
}

// On one host mpirun talks over loopback alone, but it also listens for other hosts, and version 5 refuses to start
// if told to use only loopback for that. So these tests take a network of their own where the user may make one.
class Launch : public ::testing::Test {
  void SetUp() override {
    if (unshare(CLONE_NEWNET) != 0) return;
    const detail::FileDescriptor control(socket(AF_INET, SOCK_DGRAM, 0));
    ifreq loopback{};
    std::string_view("lo").copy(loopback.ifr_name, IFNAMSIZ);
    loopback.ifr_flags = IFF_UP;
    ASSERT_EQ(ioctl(control.get(), SIOCSIFFLAGS, &loopback), 0);
  }
};

TEST_F(Launch, WithNoLauncherAsAWorldOfOne) {
  Child job(launch({JOB_PATH, "7", "default"}));
  expect_sum(job, 1, 7);
}

TEST_F(Launch, TwoJobsAtOnceUnderDictcommRun) {
  Child first(launch({CLI_PATH, "run", "-n", "3", JOB_PATH, "1", "default"}));
  Child second(launch({CLI_PATH, "run", "-n", "3", JOB_PATH, "100", "default"}));
  expect_sum(first, 3, 6);
  expect_sum(second, 3, 600);
}

TEST_F(Launch, TwoJobsAtOnceUnderMpirunWithNoExtraFlags) {
  Child first(launch({MPIRUN_PATH, "-n", "3", JOB_PATH, "1", "default"}));
  Child second(launch({MPIRUN_PATH, "-n", "3", JOB_PATH, "100", "default"}));
  expect_sum(first, 3, 6);
  expect_sum(second, 3, 600);
}

TEST_F(Launch, AfterTheProgramsOwnMpiInit) {
  Child job(launch({MPIRUN_PATH, "-n", "2", JOB_PATH, "1", "after-mpi"}, without_leak_check()));
  expect_sum(job, 2, 3);
  Child alone(launch({JOB_PATH, "1", "after-mpi"}, without_leak_check()));
  expect_sum(alone, 1, 1);
}

TEST_F(Launch, OverTheCallersAllGather) {
  Child job(launch({MPIRUN_PATH, "-n", "3", JOB_PATH, "2", "bytes"}, without_leak_check()));
  expect_sum(job, 3, 12);
}

TEST_F(Launch, FromConfig) {
  const std::string point = "@dictcomm-test-" + std::to_string(getpid());
  std::deque<Child> ranks;
  for (const char* rank : {"0", "1", "2"}) ranks.emplace_back(launch({JOB_PATH, "5", "config", rank, "3", point}));
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_CONTAINS(ranks[rank].output(), line(rank, 3, 30));
    EXPECT_EQ(ranks[rank].exit_code(), 0);
  }
}

TEST_F(Launch, ALauncherThatCannotBeUsedIsAnErrorAndNotAWorldOfOne) {
  Child job(launch({JOB_PATH, "1", "default"}, {{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}}));
  EXPECT_CONTAINS(job.output(), "set DICTCOMM_RENDEZVOUS");
  EXPECT_EQ(job.exit_code(), 1);
}

}  // namespace
}  // namespace dictcomm::test_process
