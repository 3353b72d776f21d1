#include "tools/doctor/advice.hpp"

#include <fmt/format.h>

#include <functional>
#include <set>

namespace dictcomm::detail::doctor {
namespace {

// Each rank maps about 16 MiB for staging, besides its mailboxes and UCX's own queues.
constexpr std::uint64_t kShmBytesPerRank = 32 << 20;
constexpr std::uint64_t kLeastShmBytes = 128 << 20;

std::vector<int> ranks_where(const Report& report, const std::function<bool(const RankFacts&)>& holds) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(report.ranks); ++rank) {
    if (holds(report.ranks[rank])) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<int> ends_of_pairs(const Report& report, const std::function<bool(const PairFacts&)>& holds) {
  std::set<int> ranks;
  for (const PairFacts& pair : report.pairs) {
    if (holds(pair)) ranks.insert({pair.from, pair.to});
  }
  return {ranks.begin(), ranks.end()};
}

std::string iommu_states(const Report& report, const std::vector<int>& ranks) {
  std::set<std::string> hosts;
  std::string text;
  for (const int rank : ranks) {
    const RankFacts& facts = report.ranks[rank];
    if (hosts.insert(facts.host).second) text += fmt::format(" On {}, /sys shows {}.", facts.host, facts.iommu);
  }
  return text;
}

}  // namespace

std::vector<Advice> advise(const Report& report) {
  std::vector<Advice> advice;
  const auto add = [&advice](const char* topic, const std::vector<int>& ranks, const std::string& text) {
    if (!ranks.empty()) advice.push_back({topic, ranks, text});
  };
  const auto on_host = [&report](const std::string& host) {
    return ranks_where(report, [&host](const RankFacts& other) { return other.host == host; });
  };

  add("damaged_data", ends_of_pairs(report, &PairFacts::is_damaged),
      "Data arrived damaged on a path that has no fallback. Do not train here until the memory, the GPUs and the "
      "network have been checked; another UCX_TLS may show which transport is at fault.");

  const std::vector<int> faulty = ends_of_pairs(report, &PairFacts::has_faulty_link);
  add("iommu", faulty,
      fmt::format("GPU-to-GPU copies fail. dictcomm goes through the host instead, but other libraries may not; {}.{}",
                  kFaultyLinkAdvice, iommu_states(report, faulty)));

  add("ucx_without_cuda",
      ranks_where(report, [](const RankFacts& facts) { return !facts.gpu.empty() && !facts.ucx_carries_cuda; }),
      "There is a GPU, but UCX cannot carry CUDA memory, so device tensors go through the host. Use a UCX built with "
      "CUDA (`ucx_info -d` then lists cuda_copy), and keep cuda_copy and cuda_ipc in UCX_TLS if that is set.");

  const auto lacks_shm = [&](const RankFacts& facts) {
    return facts.shm_free_bytes < std::max(kLeastShmBytes, kShmBytesPerRank * on_host(facts.host).size());
  };
  add("small_shm", ranks_where(report, lacks_shm),
      fmt::format("/dev/shm has little room, so ranks on one host may fall back to slower paths. Allow {} MiB for each "
                  "rank and at least {} MiB; Docker's flag is --shm-size.",
                  kShmBytesPerRank >> 20, kLeastShmBytes >> 20));

  // The first transport carries the messages. TCP further on may only be watching over the peer.
  const auto is_local_tcp = [&report](const PairFacts& pair) {
    return pair.transport.starts_with("tcp") && report.ranks[pair.from].host == report.ranks[pair.to].host;
  };
  add("tcp_on_one_host", ends_of_pairs(report, is_local_tcp),
      "Ranks on one host talk over TCP, which is much slower than shared memory. Unset UCX_TLS or add sm to it, and "
      "let containers share their IPC and PID namespaces.");

  const auto shares_gpu = [&](const RankFacts& facts) {
    const auto has_it = [&](int rank) { return report.ranks[rank].gpu_id == facts.gpu_id; };
    return !facts.gpu.empty() && std::ranges::count_if(on_host(facts.host), has_it) > 1;
  };
  add("shared_gpu", ranks_where(report, shares_gpu),
      "Ranks share a GPU and take turns on it, so the figures between them say nothing of a link between GPUs. Start "
      "one rank for each GPU, or check CUDA_VISIBLE_DEVICES and DICTCOMM_DEVICE.");

  std::vector<int> scattered;
  for (const std::vector<int>& ranks : report.hosts()) {
    if (ranks.back() - ranks.front() >= std::ssize(ranks))
      scattered.insert(scattered.end(), ranks.begin(), ranks.end());
  }
  std::ranges::sort(scattered);
  add("scattered_ranks", scattered,
      "The ranks of a host are not consecutive. A host can add up only neighbouring ranks' tensors before they cross "
      "the network, so large reductions send several times the bytes. Place ranks in blocks, as with mpirun --map-by "
      "slot or srun --distribution=block.");

  if (report.ranks.size() == 1) {
    add("one_rank", {0},
        "A world of one has no pairs to test. Run `dictcomm run -n 2 dictcomm doctor`, or start `dictcomm doctor` with "
        "the launcher of your job.");
  }
  return advice;
}

}  // namespace dictcomm::detail::doctor
