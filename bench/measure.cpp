#include "bench/measure.hpp"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <stdexcept>
#include <string>

namespace dictcomm::bench {
namespace {

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// Ranks leave a barrier up to one message latency apart, which is as long as the shortest calls measured here. So they
// agree on an instant instead. Where their clocks differ, the cap turns this into a plain barrier.
double start_together() {
  constexpr double kLeadSeconds = 3e-6;
  const double latest = largest(now());
  const double start = std::min(latest, now()) + kLeadSeconds;
  double time = now();
  while (time < start) time = now();
  return time;
}

std::size_t status_bytes(const std::string& name) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(name)) return std::stoull(line.substr(name.size())) * kKiB;
  }
  throw std::runtime_error("/proc/self/status has no " + name);
}

}  // namespace

Batch measure(Contender& contender, int first_step, int calls) {
  Batch batch{std::vector<double>(calls)};
  for (int i = 0; i < calls; ++i) {
    contender.prepare(first_step + i);
    const double start = start_together();
    contender.call();
    batch.seconds[i] = now() - start;
    // A rank that began checking would take memory bandwidth, or a core, from one that is still being timed.
    MPI_Barrier(MPI_COMM_WORLD);
    batch.wrong += contender.count_wrong(first_step + i);
  }
  MPI_Allreduce(MPI_IN_PLACE, batch.seconds.data(), calls, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  MPI_Allreduce(MPI_IN_PLACE, &batch.wrong, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  return batch;
}

double largest(double mine) {
  MPI_Allreduce(MPI_IN_PLACE, &mine, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return mine;
}

double quantile(std::vector<double> samples, double fraction) {
  std::sort(samples.begin(), samples.end());
  const double position = fraction * static_cast<double>(samples.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  const std::size_t above = std::min(below + 1, samples.size() - 1);
  return samples[below] + (position - static_cast<double>(below)) * (samples[above] - samples[below]);
}

std::size_t resident_bytes() { return status_bytes("VmRSS:"); }
std::size_t peak_resident_bytes() { return status_bytes("VmHWM:"); }

}  // namespace dictcomm::bench
