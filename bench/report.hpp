#pragma once
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/measure.hpp"

namespace dictcomm::bench {

enum Peer { ours, mpi, mpi_cereal, gloo, ours_in_f32, floor };
constexpr int kPeers = 6;
constexpr std::array<const char*, kPeers> kPeerNames = {"dictcomm", "mpi", "mpi+cereal", "gloo", "f32", "floor"};

/// What a workload should reach at 2 ranks on one host.
struct Marks {
  std::optional<double> times_mpi{};           ///< dictcomm's time over bare MPI's, at most
  std::optional<double> faster_than_cereal{};  ///< MPI + Cereal's time over dictcomm's, at least
  std::optional<double> times_f32{};           ///< dictcomm's time over its own for the same bytes of f32, at most
  bool one_round = false;                      ///< one round a call and no negotiation, once warm
};

struct Result {
  std::string workload;
  Marks marks;
  std::array<std::vector<Batch>, kPeers> batches{};  ///< one for each repetition, of the peers that take part
  std::array<std::uint64_t, kPeers> wrong{};         ///< in the warm-up calls too
  double calls = 0, rounds = 0, negotiations = 0;    ///< dictcomm's, in the timed calls
};

struct Memory {
  double peak_mib = 0, input_mib = 0, output_mib = 0;
  std::uint64_t wrong = 0;
};

void print_times(const Result& result, bool with_heading);
/// Says "met" or "missed" only if `judged`.
void print_marks(const std::vector<Result>& results, const std::optional<Memory>& memory, bool judged);

}  // namespace dictcomm::bench
