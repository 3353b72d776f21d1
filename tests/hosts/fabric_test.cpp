// What UCX is asked for, so that it suits the network: one that goes down for a while, and one that is EFA.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <ucp/api/ucp.h>

#include <thread>

#include <dictcomm/dictcomm.hpp>

#include "tests/hosts/network.hpp"

namespace {
std::uint64_t features_asked = 0;
}

// Comes before UCX's own.
extern "C" __attribute__((visibility("default"))) ucs_status_t ucp_init_version(unsigned api_major_version,
                                                                                unsigned api_minor_version,
                                                                                const ucp_params_t* params,
                                                                                const ucp_config_t* config,
                                                                                ucp_context_h* context_p) {
  features_asked = params->features;
  const auto real = reinterpret_cast<decltype(&ucp_init_version)>(dlsym(RTLD_NEXT, "ucp_init_version"));
  return real(api_major_version, api_minor_version, params, config, context_p);
}

namespace dictcomm::test_process {
namespace {

using namespace std::chrono_literals;

class Fabric : public Namespaces {
 protected:
  void SetUp() override {
    Namespaces::SetUp();
    if (!IsSkipped() && !HasFailure()) network_.emplace();
  }

  /// One rank on each of two hosts.
  void start(const std::function<std::string(Communicator&)>& body) {
    for (const int rank : {0, 1}) {
      ranks_.emplace_back(network_->hosts[rank].runs([=] {
        use_variables({});
        auto comm = Communicator::connect({.rank = rank,
                                           .size = 2,
                                           .rendezvous = "host0:29600",
                                           .timeout = 120s,
                                           .on_warning = [](std::string_view) {},
                                           .warn_after = 1s});
        return body(comm);
      }));
    }
  }

  void expect_to_survive(std::chrono::seconds outage) {
    start([](Communicator& comm) {
      // The ranks of `idle` send each other nothing during the outage, and those of `comm` try to.
      Communicator idle = comm.split(0);
      std::puts("connected");
      std::fflush(stdout);
      raise(SIGSTOP);
      const Value first = comm.all_reduce(comm.rank() + 1);
      return fmt::format("{} and {}", first.as<int>(), idle.all_reduce(10).as<int>());
    });
    for (Child& rank : ranks_) {
      rank.await("connected\n");
      waitpid(rank.pid(), nullptr, WUNTRACED);
    }
    std::this_thread::sleep_for(500ms);  // until all is acknowledged, as only then is a link idle
    network_->head.shell("ip link set port1 nomaster");
    for (const Child& rank : ranks_) kill(rank.pid(), SIGCONT);
    std::this_thread::sleep_for(outage);
    network_->head.shell("ip link set port1 master switch");
    for (Child& rank : ranks_) EXPECT_EQ(rank.output(), "connected\n3 and 20");
  }

  std::optional<Network> network_;
  std::deque<Child> ranks_;
};
using Outage = Fabric;

// These kernels give up after 12 s of silence, and after 2 s without an acknowledgement, where most take 28 s and
// 15 minutes.
TEST_F(Outage, ThatOutlastsTheKernelsPatienceIsSurvived) {
  for (const Host& host : network_->hosts) {
    host.shell("echo 1 >/proc/sys/net/ipv4/tcp_keepalive_probes");
#if UCP_API_VERSION >= UCP_VERSION(1, 22)  // an older one has no setting for this
    host.shell("echo 2 >/proc/sys/net/ipv4/tcp_retries2");
#endif
  }
  expect_to_survive(14s);
}

TEST_F(Outage, Of45SecondsIsSurvived) { expect_to_survive(45s); }

// UCX passes over a transport that cannot wake a sleeper if it is asked for that feature, and EFA's cannot.
TEST_F(Fabric, AHostWithEfaAsksForNoWakeUps) {
  network_->hosts[1].shell(R"(mkdir /dev/shm/class; cp -a /sys/class/net /dev/shm/class; cd /dev/shm/class
    mkdir -p infiniband/rdmap16s27/device; ln -s ../../../bus/pci/drivers/efa infiniband/rdmap16s27/device/driver
    mount --bind . /sys/class)");
  const std::string inherited = Child(program({"ls", "/proc/self/fd"})).output();
  start([&](Communicator& comm) {
    if (comm.rank() == 0) std::this_thread::sleep_for(500ms);
    const std::clock_t before = std::clock();
    const int sum = comm.all_reduce(comm.rank() + 1).as<int>();
    return fmt::format("sum {}, wake-ups {}, spun {}, leaks {}", sum, (features_asked & UCP_FEATURE_WAKEUP) != 0,
                       std::clock() - before > CLOCKS_PER_SEC / 5,
                       Child(program({"ls", "/proc/self/fd"})).output() != inherited);
  });
  EXPECT_EQ(ranks_[0].output(), "sum 3, wake-ups true, spun false, leaks false");
  EXPECT_EQ(ranks_[1].output(), "sum 3, wake-ups false, spun false, leaks false");
}

}  // namespace
}  // namespace dictcomm::test_process
