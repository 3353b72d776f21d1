// Groups that are split off a communicator share its UCX worker, and must not feel each other through it.
#include <ucp/api/ucp.h>

#include "runtime/connect.hpp"
#include "runtime/core/group.hpp"
#include "tests/failures/scene.hpp"

namespace {
std::atomic<int> workers_made = 0;
}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the linker's --wrap gives these names
extern "C" ucs_status_t __real_ucp_worker_create(ucp_context_h, const ucp_worker_params_t*, ucp_worker_h*);
extern "C" ucs_status_t __wrap_ucp_worker_create(ucp_context_h context, const ucp_worker_params_t* params,
                                                 ucp_worker_h* worker) {
  ++workers_made;
  return __real_ucp_worker_create(context, params, worker);
}
// NOLINTEND(readability-identifier-naming)

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kElements = 1 << 18;

/// In our own shared memory, and in UCX's messages through shared memory and over TCP.
constexpr std::array kTransports{kRoutes[0], kRoutes[2], kRoutes[4]};

void on_each(std::span<const Route> routes, const std::function<void()>& test) {
  for (const Route& route : routes) {
    SCOPED_TRACE(route.name);
    route.choose();
    test();
  }
}

TEST(SharedWorker, ASplitMakesNoWorkerAndOutlivesItsParent) {
  on_each(kTransports, [] {
    expect_ranks_pass(3, [](const Config& config) {
      std::optional<Communicator> comm = Communicator::connect(config);
      ASSERT_EQ(workers_made, 1);
      const int rank = comm->rank();
      Communicator pair = comm->split(0).split(rank != 0 ? 1 : 0);
      EXPECT_EQ(workers_made, 1);
      const std::string path = comm->stats().paths[3 - std::max(rank, 1)];
      comm.reset();
      EXPECT_IDENTICAL(pair.all_reduce(rank), rank != 0 ? 3 : 0);
      Worker(pair, kElements).step(Work::gather);
      if (rank != 0) {
        EXPECT_EQ(pair.stats().paths[1 - pair.rank()], path);
      }
    });
  });
}

TEST(SharedWorker, GroupsMakeTheirCallsOnThreadsOfTheirOwn) {
  on_each(kTransports, [] {
    expect_ranks_pass(2, [](const Config& config) {
      Communicator comm = Communicator::connect(config);
      Communicator group = comm.split(0);
      const auto make_calls = [](Communicator& on, std::size_t elements) {
        Worker worker(on, elements);
        for (int step = 0; step < 40; ++step) {
          if (step % 7 == on.rank()) std::this_thread::sleep_for(3ms);  // so that the peer falls asleep
          worker.step(static_cast<Work>(step % 5));
        }
      };
      const std::jthread other([&] { make_calls(group, kElements / 2); });
      make_calls(comm, kElements);
    });
  });
}

TEST(SharedWorker, AGroupFailsBesideABusyOne) {
  on_each(kTransports, [] {
    const auto has_failed = shared<std::atomic<bool>>();
    expect_ranks_pass(2, [&](const Config& config) {
      Communicator comm = Communicator::connect(config);
      Communicator group = comm.split(0);
      const std::jthread other([&] {
        if (group.rank() == 1) return group.abort("bad batch");
        expect_blame(error_from([&] { group.barrier({.timeout = 1h}); }), Errc::peer_aborted, 1, {"bad batch"});
        *has_failed = true;
      });
      const Clock::time_point give_up_at = Clock::now() + 20s;
      while (comm.all_reduce(*has_failed || Clock::now() > give_up_at ? 1 : 0).as<int>() == 0) continue;
      EXPECT_TRUE(*has_failed);
      Worker(comm, kElements).step(Work::reduce_in_place);
    });
  });
}

TEST(SharedWorker, MemoryThatAFailedGroupWasSendingIsNotReadAgain) {
  on_each(std::span(kTransports).subspan(1), [] {
    expect_ranks_pass(2, [](const Config& config) {
      constexpr std::size_t kBytes = 8 << 20;
      detail::Group parent(detail::connect_world(config));
      parent.start(20s);
      const std::unique_ptr<detail::Transport> branch = parent.transport()->branch();
      std::vector<Bytes> addresses;
      for (const auto address : parent.share(branch->address())) addresses.emplace_back(address.begin(), address.end());
      branch->set_peers(parent.rank(), addresses);

      if (parent.rank() == 0) {
        void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        branch->send(1, std::array{detail::ByteView(static_cast<std::byte*>(memory), kBytes)});
        branch->abandon();
        mprotect(memory, kBytes, PROT_NONE);
      }
      parent.synchronise();
      Bytes received(kBytes);
      if (parent.rank() == 1) branch->receive(0, received, nullptr);
      // The peer asks for the message only now, and the worker answers while the parent uses it.
      const auto is_done = [&] {
        parent.transport()->serve();
        return parent.rank() == 1 && branch->progress() == detail::Transport::Progress::done;
      };
      const Clock::time_point give_up_at = Clock::now() + 10s;
      while (parent.share(detail::bytes_of(is_done() ? "done" : ""))[1].empty()) ASSERT_LT(Clock::now(), give_up_at);
    });
  });
}

}  // namespace
}  // namespace dictcomm::test
