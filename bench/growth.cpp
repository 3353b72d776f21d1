// How a call's time grows with ten times the keys or bytes. Run it as: dictcomm run -n 2 dictcomm_growth
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include <dictcomm/dictcomm.hpp>

namespace {

using dictcomm::Communicator;
using dictcomm::Dict;

Dict numbers(std::size_t count) {
  Dict dict;
  for (std::size_t i = 0; i < count; ++i) dict[fmt::format("metric/{:07}", i)] = 1.0;
  return dict;
}

Dict floats(std::size_t bytes) { return {{"t", dictcomm::Tensor::from(std::vector<float>(bytes / sizeof(float), 1))}}; }

/// The median over calls of the slowest rank's time, so the first call, which announces the keys, does not count.
double microseconds(Communicator& comm, const Dict& dict, bool gathers) {
  std::vector<double> times(15);
  for (double& time : times) {
    comm.barrier();
    const auto start = std::chrono::steady_clock::now();
    gathers ? (void)comm.all_gather(dict) : (void)comm.all_reduce(dict);
    const std::chrono::duration<double, std::micro> mine = std::chrono::steady_clock::now() - start;
    time = comm.all_reduce(mine.count(), {.op = dictcomm::Op::max}).as<double>();
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void report(Communicator& comm, const char* unit, Dict (*make)(std::size_t), std::size_t smallest) {
  for (const bool gathers : {false, true}) {
    double previous = 0;
    for (std::size_t amount = smallest; amount <= 1000 * smallest; amount *= 10) {
      const double time = microseconds(comm, make(amount), gathers);
      if (comm.rank() == 0) {
        fmt::print("{} {:>10} {:<5} {:>10.1f} us{}\n", gathers ? "all_gather" : "all_reduce", amount, unit, time,
                   previous == 0 ? "" : fmt::format("  {:>5.1f} times the line above", time / previous));
      }
      previous = time;
    }
  }
}

}  // namespace

int main() {
  Communicator comm = Communicator::connect();
  report(comm, "keys", numbers, 1000);
  report(comm, "bytes", floats, 200'000);
}
