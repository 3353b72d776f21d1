// How much memory and how many cores the ranks of a host may use.
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/limits.hpp"

namespace dictcomm::detail {
namespace {

class Cgroups : public ::testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text;
  }

  /// Each rank has one of these lines in /proc/self/cgroup, and may run on any of 64 cores.
  bool is_crowded_in(const std::vector<std::string>& lines) const {
    std::vector<Cores> ranks;
    for (const std::string& line : lines) {
      write("/proc/self/cgroup", line + '\n');
      ranks.push_back({{UINT64_MAX}, own_cores(root_).quotas});
    }
    return is_crowded(ranks);
  }

  std::string root_ = ::testing::TempDir() + "dictcomm-cgroup-" + std::to_string(getpid());
};

TEST_F(Cgroups, TheMemoryLimitIsTheLeastOfTheHostAndEveryEnclosingOne) {
  std::string label;
  std::uint64_t host_kib = 0;
  std::ifstream("/proc/meminfo") >> label >> host_kib;
  EXPECT_GE(memory_limit(root_), host_kib * 1024);  // a container may show less in meminfo

  write("/proc/self/cgroup", "0::/job/step\n");
  write("/sys/fs/cgroup/job/step/memory.max", "max\n");
  write("/sys/fs/cgroup/job/memory.max", "5000\n");
  write("/sys/fs/cgroup/memory.max", "9000\n");
  EXPECT_EQ(memory_limit(root_), 5000U);

  write("/proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/not/mounted\n");
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  EXPECT_EQ(memory_limit(root_), 7000U);
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(memory_limit(root_), memory_limit(root_ + "/nothing"));
}

TEST_F(Cgroups, RanksAreCrowdedByAQuotaThatTheyShare) {
  write("/sys/fs/cgroup/cpu.max", "max 100000\n");
  write("/sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  for (const char* task : {"a", "b", "c"}) write(std::string("/sys/fs/cgroup/job/") + task + "/cpu.max", "50000 50000");
  EXPECT_FALSE(is_crowded_in({"0::/", "0::/", "0::/"}));
  EXPECT_FALSE(is_crowded_in({"0::/job/a", "0::/job/b", "0::/"}));
  EXPECT_TRUE(is_crowded_in({"0::/job/a", "0::/job/a"}));
  EXPECT_TRUE(is_crowded_in({"0::/job/a", "0::/job/b", "0::/job/c"}));

  write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  const std::string version_1 = "3:cpu,cpuacct:/not/mounted";
  EXPECT_FALSE(is_crowded_in({version_1, version_1}));
  EXPECT_TRUE(is_crowded_in({version_1, version_1, version_1}));
  EXPECT_FALSE(is_crowded_in({"4:cpuset:/", "4:cpuset:/", "4:cpuset:/"}));
  write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_FALSE(is_crowded_in({version_1, version_1, version_1}));
}

bool is_crowded_on(const std::vector<std::vector<std::uint64_t>>& masks) {
  std::vector<Cores> ranks(masks.size());
  for (std::size_t i = 0; i < masks.size(); ++i) ranks[i].affinity = masks[i];
  return is_crowded(ranks);
}

TEST(Affinity, RanksAreCrowdedOnlyWhereTheyOutnumberTheirCores) {
  EXPECT_FALSE(is_crowded_on({{0b1}, {0b10}, {0, 0b1}}));  // as mpirun binds them
  EXPECT_FALSE(is_crowded_on({{0b1}, {0b11}}));
  EXPECT_FALSE(is_crowded_on({{0b11}, {0b11}, {0b1100}, {0b1100}}));
  EXPECT_FALSE(is_crowded_on({{}, {}}));
  EXPECT_TRUE(is_crowded_on({{0b11}, {0b11}, {0b11}}));
  EXPECT_TRUE(is_crowded_on({{0b1}, {0b1}, {0b1111}}));
  EXPECT_TRUE(is_crowded_on({{0b011}, {0b011}, {0b110}, {0b110}}));
}

}  // namespace
}  // namespace dictcomm::detail
