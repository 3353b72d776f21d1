// How long an async `losses` reduce holds its caller while a peer is 50 ms late.
// Run it as: dictcomm run -n 2 dictcomm_submission
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include <dictcomm/dictcomm.hpp>

#include "bench/workloads.hpp"

int main() {
  using Clock = std::chrono::steady_clock;
  namespace bench = dictcomm::bench;
  constexpr int kCalls = 101;
  constexpr auto kDelay = std::chrono::milliseconds(50);

  auto comm = dictcomm::Communicator::connect();
  dictcomm::Dict losses;
  std::vector<double> times(kCalls);
  int wrong = 0;
  for (int step = 0; step < kCalls; ++step) {
    comm.barrier();
    if (comm.rank() != 0) std::this_thread::sleep_for(kDelay);
    for (int i = 0; i < bench::kLossCount; ++i) losses[bench::loss_key(i)] = bench::loss_value(i, comm.rank(), step);
    const Clock::time_point start = Clock::now();
    auto future = comm.all_reduce_async(losses);
    times[step] = std::chrono::duration<double, std::micro>(Clock::now() - start).count();
    const dictcomm::Reduced sums = future.get();
    for (int i = 0; i < bench::kLossCount; ++i)
      wrong +=
          sums.values.at(bench::loss_key(i)).as<double>() != bench::expected_loss(i, false, comm.size(), step).value;
  }
  std::sort(times.begin() + 1, times.end());
  if (comm.rank() == 0) {
    fmt::print(
        "p50 {:.1f} us (mark: 20), p99 {:.1f} us; the first call, which starts the thread, {:.1f} us; {} wrong\n",
        times[kCalls / 2], times[kCalls - 2], times[0], wrong);
  }
  return wrong == 0 ? 0 : 1;
}
