// Five ranks on two hosts, whose link is cut.
#include <dictcomm/dictcomm.hpp>

#include "tests/hosts/network.hpp"

namespace dictcomm::test_process {
namespace {

using namespace std::chrono_literals;

class Cut : public Namespaces {};

/// Until it has made 20 steps with fewer ranks.
std::string train(int rank) {
  use_variables({{"DICTCOMM_HEARTBEAT_TIMEOUT", "1 s"}});
  auto comm = Communicator::connect({.rank = rank, .size = 5, .rendezvous = "host0:29500", .timeout = 30s});
  const Dict ones{{"t", Tensor::from(std::vector(100'000, 1.0F))}};
  float total = 0;
  for (int step = 0, with_fewer = 0; with_fewer < 20 && step < 1'000'000;) {
    try {
      const Reduced sum = comm.all_reduce(ones);
      comm.commit();
      total += sum.values.at("t").as<Tensor>().data<const float>().back();
      with_fewer += comm.size() < 5 ? 1 : 0;
      if (++step == 3) std::puts("working"), std::fflush(stdout);
    } catch (const Error& error) {
      if (error.code() != Errc::peer_failed) throw;
      comm = comm.recover();
    }
  }
  return fmt::format("lost {} and {}, with a total of {}", comm.lost().at(0), comm.lost().at(1), total);
}

TEST_F(Cut, ThreeGoOnAndTwoStopEvenIfTheLinkComesBack) {
  // Again and again, as only some cuts leave a survivor's socket with no room for UCX's goodbye.
  for (int round = 0; round < 10; ++round) {
    const bool comes_back = round % 2 == 1;
    const Network network;
    std::deque<Child> ranks;
    for (int rank = 0; rank < 5; ++rank)  // rank 0 is among the two
      ranks.emplace_back(network.hosts.at(rank < 2 ? 0 : 1).runs([rank] { return train(rank); }));
    for (Child& rank : ranks) rank.await("working\n");
    network.head.shell("ip link set port0 down");
    // The two sleep through it, and wake to find nothing but closed sockets.
    for (int rank = 0; comes_back && rank < 2; ++rank) kill(ranks[rank].pid(), SIGSTOP);
    EXPECT_CONTAINS(ranks[2].output(), "working\nlost 0 and 1, with a total of");
    for (int rank = 3; rank < 5; ++rank) EXPECT_EQ(ranks[rank].output(), ranks[2].output());
    if (comes_back) {
      network.head.shell("ip link set port0 up");
      for (int rank = 0; rank < 2; ++rank) kill(ranks[rank].pid(), SIGCONT);
    }
    for (int rank = 0; rank < 2; ++rank) {
      EXPECT_CONTAINS(ranks[rank].output(), comes_back ? "been left out" : "there is no quorum");
      EXPECT_EQ(ranks[rank].exit_code(), 1) << ranks[rank].output();
    }
  }
}

}  // namespace
}  // namespace dictcomm::test_process
