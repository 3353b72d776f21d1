// The doctor's advice and wording, on made-up facts. doctor_runs.cmake tests the program.
#include <gtest/gtest.h>

#include "tests/bootstrap/child.hpp"
#include "tools/doctor/advice.hpp"
#include "tools/doctor/print.hpp"

namespace dictcomm::detail::doctor {
namespace {

/// Ranks 0 and 1 are on host a, and rank 2 on host b.
class Doctor : public ::testing::Test {
 protected:
  Doctor() {
    for (int rank = 0; rank < 3; ++rank) {
      report.ranks.push_back({.host = rank < 2 ? "a" : "b",
                              .gpu = "GPU",
                              .gpu_id = std::to_string(rank % 2),
                              .ucx_carries_cuda = true,
                              .iommu = rank < 2 ? "7 groups" : "9 groups",
                              .shm_free_bytes = 1 << 30,
                              .host_number = rank / 2});
    }
    report.pairs = {{0, 1, "sysv+tcp", Measurement(), Verdict::direct, "direct", Measurement()},
                    {0, 2, "tcp", Measurement(), Verdict::direct, "direct", Measurement()}};
  }

  std::string only_advice(const std::string& topic, const std::vector<int>& ranks) const {
    const std::vector<Advice> advice = advise(report);
    EXPECT_EQ(advice.size(), 1U);
    EXPECT_EQ(advice.at(0).topic, topic);
    EXPECT_EQ(advice[0].ranks, ranks);
    return advice[0].text;
  }

  Report report;
};

TEST_F(Doctor, ASoundJobGetsNoAdvice) {
  EXPECT_TRUE(advise(report).empty());
  EXPECT_CONTAINS(as_text(report, {}), "No fault found");
}

TEST_F(Doctor, HostsAreListedAndScatteredOnesGetAdvice) {
  EXPECT_CONTAINS(as_text(report, {}), "host 0: a, ranks 0-1\nhost 1: b, rank 2\n");
  std::swap(report.ranks[1], report.ranks[2]);
  report.pairs.clear();
  only_advice("scattered_ranks", {0, 2});
}

TEST_F(Doctor, AFaultyLinkPointsToTheIommuOfItsHosts) {
  for (const Verdict found : {Verdict::zeros, Verdict::damaged, Verdict::nothing_arrived, Verdict::damaged_in_flight}) {
    report.pairs[0].verdict = found;
    const std::string text = only_advice("iommu", {0, 1});
    EXPECT_CONTAINS(text, "On a, /sys shows 7 groups");
    EXPECT_LACKS(text, "9 groups");
    EXPECT_FALSE(report.is_healthy());
  }
}

TEST_F(Doctor, DamagedDataFails) {
  report.pairs[1].device->intact = false;
  only_advice("damaged_data", {0, 2});
  EXPECT_CONTAINS(as_text(report, {}), "DAMAGED");
  EXPECT_FALSE(report.is_healthy());
}

TEST_F(Doctor, UcxWithoutCudaMattersOnlyBesideAGpu) {
  report.ranks[1].ucx_carries_cuda = report.ranks[2].ucx_carries_cuda = false;
  report.ranks[1].gpu.clear();
  only_advice("ucx_without_cuda", {2});
  EXPECT_TRUE(report.is_healthy());
}

TEST_F(Doctor, TheRoomNeededInShmGrowsWithTheRanksOnAHost) {
  report.ranks[2].shm_free_bytes = 64 << 20;
  only_advice("small_shm", {2});
  report.pairs.clear();
  report.ranks.assign(4, {.shm_free_bytes = 128 << 20});
  EXPECT_TRUE(advise(report).empty());
  report.ranks.push_back(report.ranks[0]);
  only_advice("small_shm", {0, 1, 2, 3, 4});
}

TEST_F(Doctor, TcpMattersOnlyWithinAHost) {
  report.pairs[0].transport = "tcp";
  only_advice("tcp_on_one_host", {0, 1});
}

TEST_F(Doctor, OnlyRanksOnOneHostShareAGpu) {
  report.ranks[1].gpu_id = "0";
  only_advice("shared_gpu", {0, 1});
}

TEST_F(Doctor, AnyBytesInAHostNameAreValidJson) {
  // One U+FFFD stands for each longest run of bytes that could have begun a character, as Unicode recommends.
  const std::pair<std::string, std::string> cases[] = {{std::string("\"\\\n\0", 4), R"(\"\\\n\u0000)"},
                                                       {"é€😀", "é€😀"},
                                                       {"\xff-\x80", "\ufffd-\ufffd"},
                                                       {"\xe2\x82", "\ufffd"},
                                                       {"\xc3\"", "\ufffd\\\""},
                                                       {"\xe0\x80\xaf", "\ufffd\ufffd\ufffd"},
                                                       {"\xed\xa0\x80", "\ufffd\ufffd\ufffd"},
                                                       {"\xf4\x90\x80\x80", "\ufffd\ufffd\ufffd\ufffd"}};
  for (const auto& [name, json] : cases) {
    report.ranks[0].host = name;
    EXPECT_CONTAINS(as_json(report, {}), "\"host\": \"" + json + "\",");
  }
}

}  // namespace
}  // namespace dictcomm::detail::doctor
