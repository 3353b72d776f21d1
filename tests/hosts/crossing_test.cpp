// What crosses between two hosts of four ranks, counted at the interface.
#include <gtest/gtest.h>

#include <fstream>
#include <sstream>

#include <dictcomm/dictcomm.hpp>

#include "tests/hosts/network.hpp"

namespace dictcomm::test_process {
namespace {

using namespace std::chrono_literals;

constexpr int kRanks = 8;
constexpr int kElements = 1 << 20;
constexpr double kBytes = kElements * sizeof(float);

double sent(const std::string& unit) {
  double count = 0;
  std::ifstream("/sys/class/net/eth0/statistics/tx_" + unit) >> count;
  return count;
}

Dict ramp(int count, int scale) {
  std::vector<float> elements(count);
  for (int i = 0; i < count; ++i) elements[i] = static_cast<float>(i % 9973 * scale);
  return {{"x", Tensor::from(std::move(elements))}};
}

/// What this rank's host sends in one call that returns true, with links and keys that are not new.
double cost(Communicator& comm, const std::string& unit, int calls, const std::function<bool()>& call) {
  bool is_right = call();
  comm.barrier();
  const double before = sent(unit);
  comm.barrier();
  for (int i = 0; i < calls; ++i) is_right = call() && is_right;
  comm.barrier();
  if (!is_right) throw std::runtime_error("a wrong result");
  return (sent(unit) - before) / calls;
}

struct Costs {
  double reduce, gather, broadcast;  // in payloads
  double packets;                    // of a small reduction
};

std::string measure(const Config& config) {
  auto comm = Communicator::connect(config);
  const Dict own = ramp(kElements, comm.rank() + 1), sum = ramp(kElements, kRanks * (kRanks + 1) / 2);
  const Dict first = ramp(kElements, 1);
  std::vector<Dict> parts;
  parts.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) parts.push_back(ramp(kElements / kRanks, rank));
  Dict numbers;
  for (int i = 0; i < 32; ++i) numbers[i] = 1.0;
  const Costs costs{cost(comm, "bytes", 1, [&] { return comm.all_reduce(own).values == sum; }) / kBytes,
                    cost(comm, "bytes", 1, [&] { return comm.all_gather(parts[comm.rank()]) == parts; }) / kBytes,
                    cost(comm, "bytes", 1, [&] { return comm.broadcast(own, 0) == first; }) / kBytes,
                    cost(comm, "packets", 2000, [&] { return comm.all_reduce(numbers).values.at(31) == Value(8.0); })};
  const auto is_mapped = [](const std::string& path) { return path.starts_with("mapped"); };
  return fmt::format("{} {} {} {} {}", costs.reduce, costs.gather, costs.broadcast, costs.packets,
                     std::ranges::count_if(comm.stats().paths, is_mapped));
}

class Crossing : public Namespaces {
 protected:
  /// Of the two hosts, the first of which has rank 0.
  static std::array<Costs, 2> costs_with(const std::function<int(int)>& host_of) {
    const Network network;
    std::deque<Child> ranks;
    for (int rank = 0; rank < kRanks; ++rank) {
      const Config config{.rank = rank, .size = kRanks, .rendezvous = "host0:29600", .timeout = 40s};
      ranks.emplace_back(network.hosts.at(host_of(rank)).runs([config] { return use_variables({}), measure(config); }));
    }
    std::array<Costs, 2> costs{};
    for (int rank = 0; rank < kRanks; ++rank) {
      Costs& its = costs.at(host_of(rank));
      int mapped = 0, neighbours = -1;
      for (int other = 0; other < kRanks; ++other) neighbours += host_of(other) == host_of(rank) ? 1 : 0;
      EXPECT_TRUE(std::istringstream(ranks[rank].output()) >> its.reduce >> its.gather >> its.broadcast >>
                  its.packets >> mapped)
          << ranks[rank].output();
      EXPECT_EQ(mapped, neighbours);
    }
    // One message, and TCP may acknowledge every second one by itself.
    for (const Costs& each : costs) EXPECT_NEAR(each.packets, 1.25, 0.3);
    EXPECT_NEAR(costs[0].broadcast, 1, 0.05);
    EXPECT_NEAR(costs[1].broadcast, 0, 0.05);
    return costs;
  }
};

TEST_F(Crossing, RanksInBlocksSendEachByteOnce) {
  for (const Costs& host : costs_with([](int rank) { return rank / 4; })) {
    EXPECT_NEAR(host.reduce, 1, 0.05);
    EXPECT_NEAR(host.gather, 0.5, 0.025);
  }
}

// No two neighbours in the tree share a host, so four inputs cross for each result that does.
TEST_F(Crossing, RanksDealtOutInTurnSendEachInputAndResultOnce) {
  for (const Costs& host : costs_with([](int rank) { return rank % 2; })) {
    EXPECT_NEAR(host.reduce, 2.5, 0.1);
    EXPECT_NEAR(host.gather, 0.5, 0.025);
  }
}

TEST_F(Crossing, UnevenHostsGatherEachByteOnce) {
  const auto costs = costs_with([](int rank) { return rank / 5; });
  EXPECT_NEAR(costs[0].gather, 5.0 / 8, 0.025);
  EXPECT_NEAR(costs[1].gather, 3.0 / 8, 0.025);
}

}  // namespace
}  // namespace dictcomm::test_process
