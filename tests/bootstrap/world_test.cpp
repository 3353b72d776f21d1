// What connect() and split() settle, seen from inside the library.
#include "runtime/connect.hpp"

#include <sched.h>
#include <sys/socket.h>

#include <atomic>
#include <thread>

#include "base/limits.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/processes.hpp"

namespace {
std::atomic<bool> next_accept_is_slow = false;
}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the linker's --wrap gives these names
extern "C" int __real_accept4(int listener, sockaddr* address, socklen_t* length, int flags);
extern "C" int __wrap_accept4(int listener, sockaddr* address, socklen_t* length, int flags) {
  if (next_accept_is_slow.exchange(false)) std::this_thread::sleep_for(std::chrono::milliseconds(400));
  return __real_accept4(listener, address, length, flags);
}
// NOLINTEND(readability-identifier-naming)

namespace dictcomm::test {
namespace {

std::vector<int> allowed_cores() {
  cpu_set_t set;
  EXPECT_EQ(sched_getaffinity(0, sizeof set, &set), 0);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

void expect_crowding(const std::vector<int>& core_of_rank, bool is_crowded) {
  setenv("UCX_NET_DEVICES", "lo", 1);
  expect_ranks_pass(static_cast<int>(core_of_rank.size()), [&](const Config& config) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(core_of_rank[*config.rank], &set);
    ASSERT_EQ(sched_setaffinity(0, sizeof set, &set), 0);
    EXPECT_EQ(detail::connect_world(config).world.is_crowded, is_crowded);
  });
}

TEST(World, TwoRanksBoundToOneCoreAreCrowded) {
  const int core = allowed_cores().at(0);
  expect_crowding({core, core}, true);
}

TEST(World, RanksBoundToACoreEachAreNotCrowded) {
  const std::vector<int> cores = allowed_cores();
  const auto is_tight = [](const detail::CpuQuota& quota) { return quota.millicores < 2000; };
  if (cores.size() < 2 || std::ranges::any_of(detail::own_cores().quotas, is_tight)) GTEST_SKIP() << "needs two cores";
  expect_crowding({cores[0], cores[1]}, false);
}

TEST(World, ASplitMayHaveTheLongestTimeoutAndWaitsForASlowPeer) {
  setenv("UCX_NET_DEVICES", "lo", 1);
  expect_ranks_pass(2, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    next_accept_is_slow = comm.rank() == 1;
    Communicator group = comm.split(0, {.timeout = std::chrono::milliseconds::max()});
    EXPECT_IDENTICAL(group.all_reduce(1, {.timeout = std::chrono::milliseconds::max()}), 2);
    EXPECT_FALSE(next_accept_is_slow);
  });
}

}  // namespace
}  // namespace dictcomm::test
