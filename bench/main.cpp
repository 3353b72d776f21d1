// Runs each workload through dictcomm and its peers. docs/benchmarks.md describes the method.
#include <benchmark/benchmark.h>
#include <fmt/format.h>
#include <mpi.h>

#include <dictcomm/dictcomm.hpp>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "bench/catalogue.hpp"
#include "bench/measure.hpp"
#include "bench/report.hpp"

namespace dictcomm::bench {
namespace {

constexpr const char* kUsage = R"(Usage: mpirun -n RANKS dictcomm_bench [FLAGS]

  --benchmark_filter=REGEX    only the workloads that match, such as 'losses|ragged' or grads/1MiB
  --benchmark_list_tests      list the workloads
  --benchmark_repetitions=N   default: 5
  --benchmark_out=FILE        also write each repetition as JSON
  --sweep                     other sizes, key counts and key lengths, in place of the workloads
  --gloo                      time Gloo too, over loopback
  --quick                     a few calls of each workload, to check the results only
)";

struct Choices {
  bool quick = false;
  bool sweep = false;
  bool gloo = false;
};

// One Google Benchmark repetition is a batch of calls by each peer. Iteration counts are fixed, as ranks that chose
// their own would wait for each other.
class Suite {
 public:
  Suite(Communicator& comm, const Choices& choices, std::size_t idle_bytes)
      : comm_(comm),
        choices_(choices),
        idle_bytes_(idle_bytes),
        catalogue_(comm, choices.gloo),
        workloads_(choices.sweep ? catalogue_.sweep() : catalogue_.workloads()) {}

  // Returns the number of wrong values.
  std::uint64_t run() {
    // The high-water mark never falls, so memory is measured before anything else has raised it.
    if (!choices_.sweep)
      add("features/memory", [this](benchmark::State& state) { measure_memory(state); })->Repetitions(1);
    for (const Workload& workload : workloads_) {
      add(workload.name, [this, &workload](benchmark::State& state) { repeat(workload, state); });
    }
    Silent silent;
    std::ostream nowhere(nullptr);
    if (comm_.rank() != 0) silent.SetOutputStream(&nowhere);
    if (benchmark::RunSpecifiedBenchmarks(&silent) == 0) throw std::invalid_argument("the filter matches no workload");
    finish_workload();
    if (comm_.rank() == 0 && (memory_ || !results_.empty()))
      print_marks(results_, memory_, comm_.size() == 2 && catalogue_.is_one_host() && !choices_.quick);

    std::uint64_t wrong = memory_ ? memory_->wrong : 0;
    for (const Result& result : results_) {
      for (const std::uint64_t count : result.wrong) wrong += count;
    }
    return wrong;
  }

 private:
  class Silent final : public benchmark::BenchmarkReporter {
    bool ReportContext(const Context&) override { return true; }
    void ReportRuns(const std::vector<Run>&) override {}
  };

  static auto add(const std::string& name, const std::function<void(benchmark::State&)>& body)
      -> decltype(benchmark::RegisterBenchmark("", body)) {
    const auto once = [body](benchmark::State& state) {
      while (state.KeepRunning()) body(state);
    };
    return benchmark::RegisterBenchmark(name.c_str(), once)->Iterations(1)->UseManualTime();
  }

  void measure_memory(benchmark::State& state) {
    const Batch batch = measure(*dictcomm_gather(comm_, features_layout), 0, choices_.quick ? 1 : 5);
    const auto mib = [](std::size_t bytes) { return static_cast<double>(bytes) / kMiB; };
    Memory& memory = memory_.emplace();
    memory.wrong = batch.wrong;
    memory.peak_mib = largest(mib(peak_resident_bytes() - idle_bytes_));
    memory.input_mib = largest(mib(total_bytes(features_layout(comm_.rank()))));
    for (int rank = 0; rank < comm_.size(); ++rank) memory.output_mib += mib(total_bytes(features_layout(rank)));
    state.SetIterationTime(quantile(batch.seconds, 0.5));
    state.counters["peak_mib"] = memory.peak_mib;
  }

  void finish_workload() {
    contenders_ = {};
    if (comm_.rank() == 0 && !results_.empty()) print_times(results_.back(), results_.size() == 1);
  }

  void repeat(const Workload& workload, benchmark::State& state) {
    const bool fresh = results_.empty() || results_.back().workload != workload.name;
    if (fresh) {
      finish_workload();
      results_.push_back({workload.name, workload.marks});
      contenders_ = workload.make();
      step_ = 0;
    }
    Result& result = results_.back();
    const int calls = choices_.quick ? std::max(1, workload.calls / 500) : workload.calls;
    const int warm_up = calls / 10 + (fresh ? 1 : 0);
    const auto first = static_cast<int>(result.batches[ours].size());  // the peers take turns to go first
    for (int turn = 0; turn < kPeers; ++turn) {
      const int peer = (first + turn) % kPeers;
      if (!contenders_[peer]) continue;
      // Gloo takes a hundred times as long over the small workloads.
      const int own_calls = peer == gloo ? std::min(calls, 200) : calls;
      result.wrong[peer] += measure(*contenders_[peer], step_, std::min(warm_up, own_calls)).wrong;
      const Stats before = comm_.stats();
      const Batch& batch = result.batches[peer].emplace_back(measure(*contenders_[peer], step_ + warm_up, own_calls));
      const Stats after = comm_.stats();
      result.wrong[peer] += batch.wrong;
      result.rounds += largest(static_cast<double>(after.rounds - before.rounds));
      result.negotiations += largest(static_cast<double>(after.negotiations - before.negotiations));

      const std::string name = kPeerNames[peer];
      state.counters[name + "_p50_us"] = quantile(batch.seconds, 0.5) * 1e6;
      state.counters[name + "_p99_us"] = quantile(batch.seconds, 0.99) * 1e6;
      state.counters[name + "_wrong"] = static_cast<double>(batch.wrong);
    }
    result.calls += calls;
    step_ += warm_up + calls;
    state.SetIterationTime(quantile(result.batches[ours].back().seconds, 0.5));
  }

  Communicator& comm_;
  Choices choices_;
  std::size_t idle_bytes_;
  Catalogue catalogue_;
  std::vector<Workload> workloads_;
  Contenders contenders_;  // of the workload in hand only, as the large ones hold hundreds of MiB
  int step_ = 0;
  std::vector<Result> results_;
  std::optional<Memory> memory_;
};

void print_setting(const Communicator& comm) {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string_view version = text.data();
  fmt::print("World of {}; {}\n", comm.size(), version.substr(0, version.find_first_of(",\n")));
  const std::vector<std::string> paths = comm.stats().paths;
  for (std::size_t peer = 1; peer < paths.size(); ++peer) fmt::print("UCX from rank 0 to {}: {}\n", peer, paths[peer]);
  fmt::print("\n");
}

int run(std::span<char*> given) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const auto has = [given](std::string_view flag) {
    return std::find(given.begin(), given.end(), flag) != given.end();
  };
  const Choices choices{has("--quick"), has("--sweep"), has("--gloo")};
  std::string repetitions = choices.quick ? "--benchmark_repetitions=1" : "--benchmark_repetitions=5";
  std::vector<char*> flags{given[0], repetitions.data()};
  for (char* text : given.subspan(1)) {
    const std::string_view flag = text, name = flag.substr(0, flag.find('='));
    if (flag == "--help" || flag == "-h") {
      if (rank == 0) fmt::print("{}", kUsage);
      return 0;
    }
    // Google Benchmark's other flags, such as random interleaving, would put the ranks out of step.
    if (name == "--benchmark_filter" || name == "--benchmark_list_tests") {
      flags.push_back(text);
    } else if (flag.starts_with("--benchmark_repetitions=")) {
      if (std::strtol(text + name.size() + 1, nullptr, 10) < 1)
        throw std::invalid_argument("repetitions must be a number above 0");
      flags.push_back(text);
    } else if (name == "--benchmark_out") {
      if (rank == 0) flags.push_back(text);
    } else if (flag != "--quick" && flag != "--sweep" && flag != "--gloo") {
      if (rank == 0) fmt::print(stderr, "dictcomm_bench: unknown flag {}\n\n{}", flag, kUsage);
      return 2;
    }
  }
  int count = static_cast<int>(flags.size());
  benchmark::Initialize(&count, flags.data());
  if (benchmark::ReportUnrecognizedArguments(count, flags.data())) return 2;

  const std::size_t idle_bytes = resident_bytes();
  Communicator comm = Communicator::connect();
  comm.barrier();
  if (rank == 0) print_setting(comm);
  const std::uint64_t wrong = Suite(comm, choices, idle_bytes).run();
  benchmark::Shutdown();
  if (wrong != 0 && rank == 0) fmt::print(stderr, "dictcomm_bench: {} values were wrong\n", wrong);
  return wrong == 0 ? 0 : 1;
}

}  // namespace
}  // namespace dictcomm::bench

int main(int argc, char** argv) {
  setenv("OMPI_MCA_osc", "sm", 0);  // the others complain when the floor asks for shared memory
  MPI_Init(&argc, &argv);
  int status = 1;
  try {
    status = dictcomm::bench::run({argv, static_cast<std::size_t>(argc)});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "dictcomm_bench: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  std::fflush(stdout);
  MPI_Finalize();
  return status;
}
