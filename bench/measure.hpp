#pragma once
// Every rank calls `measure` and `largest` together, and gets the same answer.
#include <cstddef>
#include <cstdint>
#include <vector>

#include "bench/contender.hpp"

namespace dictcomm::bench {

struct Batch {
  std::vector<double> seconds;  ///< for each call, the time that the slowest rank took
  std::uint64_t wrong = 0;      ///< wrong values, over all calls and ranks
};

/// Times and checks `calls` calls, at the steps from `first_step` on.
Batch measure(Contender& contender, int first_step, int calls);

double largest(double mine);

/// Interpolates between the two nearest samples.
double quantile(std::vector<double> samples, double fraction);

/// This process's resident memory: now, and at its highest so far.
std::size_t resident_bytes();
std::size_t peak_resident_bytes();

}  // namespace dictcomm::bench
