// Many ranks on four hosts, under a limit on descriptors. It prints what connecting has cost them.
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <atomic>
#include <filesystem>
#include <numeric>
#include <sstream>

#include <dictcomm/dictcomm.hpp>

#include "tests/hosts/network.hpp"

namespace {

std::atomic<std::uint64_t> bytes_sent = 0;

}  // namespace

// All that the rendezvous and the failure detector send goes through this one, which takes the place of libc's.
extern "C" __attribute__((visibility("default"))) ssize_t send(
    int fd, const void* bytes, size_t size, int flags) {  // NOLINT(readability-inconsistent-declaration-parameter-name)
  const ssize_t sent = sendto(fd, bytes, size, flags, nullptr, 0);
  if (sent > 0) bytes_sent += sent;
  return sent;
}

namespace dictcomm::test_process {
namespace {

using namespace std::chrono_literals;

std::ptrdiff_t descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), std::filesystem::directory_iterator()) - 1;
}

std::string connect_and_work(const Config& config, rlim_t limit) {
  use_variables({});
  close_range(3, ~0U, 0);
  const rlimit both{limit, limit};
  must(setrlimit(RLIMIT_NOFILE, &both), "setrlimit");
  bytes_sent = 0;
  auto comm = Communicator::connect(config);
  const std::uint64_t start_up = bytes_sent;
  const std::vector<float> ones(100'000, 1);
  const Dict sum = comm.all_reduce({{"rank", comm.rank()}, {"ones", Tensor::from(ones)}}).values;
  const Dict copy = comm.broadcast(comm.rank() == 1 ? sum : Dict(), 1);
  const Dict due{{"rank", comm.size() * (comm.size() - 1) / 2},
                 {"ones", Tensor::from(std::vector(ones.size(), static_cast<float>(comm.size())))}};
  if (sum != due || copy != due) return "a wrong result";
  const std::string report = fmt::format("{} {}", descriptors(), start_up);
  comm.barrier();
  return report;
}

class StartUp : public Namespaces {
 protected:
  static void expect_to_connect(int size, rlim_t limit, std::chrono::minutes patience) {
    const Network network;
    const auto start = std::chrono::steady_clock::now();
    std::deque<Child> ranks;
    for (int rank = 0; rank < size; ++rank) {
      const Config config{
          .rank = rank, .size = size, .rendezvous = "host0:29600", .timeout = patience, .warn_after = patience};
      ranks.emplace_back(
          network.hosts.at(rank * Network::kHosts / size).runs([=] { return connect_and_work(config, limit); }),
          patience);
    }
    std::vector<std::uint64_t> open(size), bytes(size);
    for (int rank = 0; rank < size; ++rank)
      ASSERT_TRUE(std::istringstream(ranks[rank].output()) >> open[rank] >> bytes[rank])
          << "rank " << rank << ": " << ranks[rank].output();
    const std::uint64_t total = std::accumulate(bytes.begin(), bytes.end(), std::uint64_t{0});
    fmt::print(
        "{} ranks in {:.1f} s. Descriptors: {} to {}. Bytes sent in connect(): {} by rank 0, at most {}, {} in all\n",
        size, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(), std::ranges::min(open),
        std::ranges::max(open), bytes[0], std::ranges::max(bytes), total);
    EXPECT_GT(bytes[0], 0U);
    EXPECT_LT(std::ranges::max(bytes), 20 * total / size) << "a rank sends a table to too many";
  }
};

TEST_F(StartUp, MoreRanksThanDescriptorsConnect) { expect_to_connect(160, 150, 2min); }
TEST_F(StartUp, AThousandRanksConnect) { expect_to_connect(1024, 1024, 20min); }

}  // namespace
}  // namespace dictcomm::test_process
