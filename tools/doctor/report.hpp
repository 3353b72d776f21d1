// What `dictcomm doctor` finds. examine() fills it in, advise() draws conclusions, and print.hpp words both.
#pragma once
#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/device/verdict.hpp"

namespace dictcomm::detail::doctor {

struct RankFacts {
  std::string host{};
  int pid = 0;
  std::string version{};  ///< of dictcomm
  std::string ucx{};
  std::string cuda{};
  std::string driver{};           ///< the release of NVIDIA's kernel module; empty if none is loaded
  std::string gpu{};              ///< empty if the rank has none
  std::string gpu_id{};           ///< equal on the ranks of a host that share one
  bool ucx_carries_cuda = false;  ///< asked only where there is a GPU
  std::string iommu{};
  std::uint64_t shm_free_bytes = 0;
  int host_number = 0;  ///< equal on the ranks that the collectives take for one host
};

struct Measurement {
  double latency_us = 0;
  double gb_per_s = 0;
  bool intact = true;
};

/// What goes from one rank to another. A step that was not reached leaves its fields empty.
struct PairFacts {
  int from = 0;
  int to = 0;
  std::string transport{};
  std::optional<Measurement> host{};
  std::optional<Verdict> verdict{};
  std::string device_path{};
  std::optional<Measurement> device{};

  /// Which way the router has chosen.
  const char* route() const { return transport.starts_with("mapped") ? "shm" : "ucp"; }
  bool is_damaged() const { return (host && !host->intact) || (device && !device->intact); }
  bool has_faulty_link() const { return verdict && is_faulty(*verdict); }
};

struct Report {
  std::vector<RankFacts> ranks{};
  std::vector<PairFacts> pairs{};
  std::size_t message_bytes = 0;  ///< of the messages that gave the bandwidths
  std::optional<double> probe_ms{};
  std::string error{};  ///< why the examination ended early

  /// The ranks of each host.
  std::vector<std::vector<int>> hosts() const {
    std::vector<std::vector<int>> all;
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      all.resize(std::max<std::size_t>(all.size(), ranks[rank].host_number + 1));
      all[ranks[rank].host_number].push_back(rank);
    }
    return all;
  }

  bool is_healthy() const {
    return error.empty() && std::ranges::none_of(pairs, &PairFacts::is_damaged) &&
           std::ranges::none_of(pairs, &PairFacts::has_faulty_link);
  }
};

struct Advice {
  std::string topic;  ///< a fixed word, for programs
  std::vector<int> ranks;
  std::string text;
};

}  // namespace dictcomm::detail::doctor
