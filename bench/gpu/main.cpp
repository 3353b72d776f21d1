// Times dictcomm on device tensors beside NCCL. docs/benchmarks.md has the method.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>

#include "bench/gpu/contenders.hpp"
#include "bench/gpu/marks.hpp"

namespace dictcomm::bench {
namespace {

constexpr std::chrono::seconds kPartLimit(90);
constexpr double kRowSeconds = 0.4;
constexpr const char* kNoComparison =
    "Ranks share a GPU, which runs them in turns, and NCCL goes over sockets: THIS IS NO COMPARISON of speed.";

// Neither CUDA nor NCCL has a deadline of its own.
void give_up(int /*signal*/) {
  constexpr std::string_view kText = "dictcomm_gpu_bench: the part named last has hung; giving up\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kText.data(), kText.size());
  _exit(1);
}

class Benchmark {
 public:
  explicit Benchmark(Communicator& control) : control_(control), workloads_(gpu_workloads(control.size())) {}

  /// Whether nothing failed and no value was wrong.
  bool run(int devices) {
    choose_device(devices);
    part("Probe and checksums", [this] { wrong_ += measure_probe_and_checksums(rig_); });
    part("Staging", [this] { wrong_ += measure_staging(rig_); });
    part("dictcomm, direct", [this] { time_dictcomm("direct", DevicePath::direct); });
    part("dictcomm, staged", [this] { time_dictcomm("staged", DevicePath::staged); });
    part("NCCL", [this] { time_nccl(); });  // last, so that its threads and its faults reach no other part
    print_ratios();
    rig_.say(fmt::format("\n{} wrong values, {} failed parts", wrong_, failures_));
    return wrong_ == 0 && failures_ == 0;
  }

  void write(const std::string& path) const {
    if (!(std::ofstream(path) << results_.dump(1, ' ', false, nlohmann::json::error_handler_t::replace) << '\n'
                              << std::flush))
      throw std::runtime_error("cannot write " + path);
  }

 private:
  void choose_device(int devices) {
    rig_.rank = control_.rank();
    rig_.size = control_.size();
    rig_.device = control_.local_rank() % devices;
    rig_.one_host = control_.all_reduce(control_.local_rank(), {.op = Op::max}).as<int>() == rig_.size - 1;
    check(cudaSetDevice(rig_.device), "cudaSetDevice");
    check(cudaStreamCreateWithFlags(&rig_.stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    cudaDeviceProp gpu{};
    check(cudaGetDeviceProperties(&gpu, rig_.device), "cudaGetDeviceProperties");
    const std::vector<std::string> ids = share_text(control_, {gpu.uuid.bytes, sizeof gpu.uuid.bytes});
    rig_.shares_gpu = std::set(ids.begin(), ids.end()).size() < ids.size();
    const std::string mine = fmt::format("rank {}: cuda:{}, {}", rig_.rank, rig_.device, std::string_view(gpu.name));
    for (const std::string& line : share_text(control_, mine)) rig_.say(line);
    if (rig_.shares_gpu) rig_.say(kNoComparison);
    results_ = {{"gpu", std::string(gpu.name)},
                {"ranks", rig_.size},
                {"shares_gpu", rig_.shares_gpu},
                {"rows", nlohmann::json::array()}};
  }

  /// A part has communicators of its own, so the ranks are in step again after one has failed.
  void part(const std::string& title, const std::function<void()>& body) {
    rig_.say("\n" + title);
    alarm(kPartLimit.count());
    std::string skipped;
    bool failed = false;
    try {
      body();
    } catch (const Unavailable& reason) {
      skipped = reason.what();
    } catch (const std::exception& error) {
      failed = true;
      fmt::print(stderr, "{}: FAILED on rank {}: {}\n", title, rig_.rank, error.what());
    }
    if (!skipped.empty()) rig_.say("  skipped: " + skipped);
    failures_ += control_.all_reduce(failed ? 1 : 0, {.op = Op::max}).as<int>();
  }

  void time_dictcomm(const std::string& peer, DevicePath path) {
    Communicator comm = Communicator::connect(rig_.config(path));
    const Buffer memory = device_buffer(kMiB);
    check(cudaMemsetAsync(memory.get(), 0, kMiB, rig_.stream), "cudaMemsetAsync");
    rig_.finish();
    Dict dict;
    dict["x"] = Tensor::view(memory.get(), DType::u8, {kMiB}, {}, Device::cuda(rig_.device));
    comm.barrier();
    const double start = now();
    try {
      static_cast<void>(comm.all_gather(dict, {.stream = rig_.stream}));
    } catch (const Error& error) {
      if (lacks_direct_path(error)) throw Unavailable(error.what());
      throw;
    }
    rig_.say(fmt::format("  first call, with this communicator's set-up: {:.1f} ms", (now() - start) * 1e3));
    const std::vector<std::string> paths = comm.stats().device_paths;
    for (std::size_t to = 1; to < paths.size(); ++to) rig_.say(fmt::format("  path to rank {}: {}", to, paths[to]));
    print_heading();
    for (const GpuWorkload& workload : workloads_) row(comm, workload, peer, with_dictcomm(rig_, workload, comm));
  }

  void time_nccl() {
    Communicator comm = Communicator::connect(rig_.config());
    Nccl nccl(rig_, comm);
    rig_.say("  version " + nccl.version());
    print_heading();
    for (const GpuWorkload& workload : workloads_) {
      row(comm, workload, "bare", with_bare_nccl(rig_, workload, nccl));
      row(comm, workload, "packed", with_packed_nccl(rig_, workload, nccl));
      if (workload.kind != GpuWorkload::Kind::grads)
        row(comm, workload, "padded", with_padded_nccl(rig_, workload, nccl));
    }
    nccl.close();
  }

  static constexpr auto kColumns = "  {:<16}{:<7}{:>11}{:>10}{:>7}{:>6}{:>12}{:>14}{:>14}{:>8}{:>7}";

  void print_heading() const {
    rig_.say(fmt::format(kColumns, "workload", "peer", "size (B)", "count", "type", "redop", "time (us)",
                         "algbw (GB/s)", "busbw (GB/s)", "#wrong", "calls"));
  }

  void row(Communicator& comm, const GpuWorkload& workload, const std::string& peer, const ContenderPtr& contender) {
    const Timing timing = take_turns(rig_, comm, {contender.get()}, kRowSeconds)[0];
    const bool gathers = workload.kind == GpuWorkload::Kind::gather;
    const double algbw = static_cast<double>(workload.size()) / timing.seconds / 1e9;
    const double busbw = algbw * (gathers ? 1 : 2) * (rig_.size - 1) / rig_.size;
    const std::size_t count =
        workload.size() / (gathers ? rig_.size : item_size(workload.dtype(workload.layouts[0][0])));
    rig_.say(fmt::format(kColumns, workload.name, peer, workload.size(), count,
                         gathers                 ? "uint8"
                         : workload.has_losses() ? "double"
                                                 : "float",
                         gathers ? "none" : "sum", fmt::format("{:.1f}", timing.seconds * 1e6),
                         fmt::format("{:.3f}", algbw), fmt::format("{:.3f}", busbw), timing.wrong, timing.calls));
    results_["rows"].push_back({{"workload", workload.name},
                                {"peer", peer},
                                {"size", workload.size()},
                                {"time_us", timing.seconds * 1e6},
                                {"algbw", algbw},
                                {"busbw", busbw},
                                {"wrong", timing.wrong}});
    wrong_ += timing.wrong;
    seconds_[{workload.name, peer}] = timing.seconds;
  }

  void print_ratios() const {
    struct Aim {
      const char* workload;
      const char* baseline;
      double speed;
    };
    rig_.say("\ndictcomm's speed, as a multiple of NCCL's");
    if (rig_.shares_gpu) rig_.say(std::string("  ") + kNoComparison);
    for (const Aim& aim : {Aim{"eval", "padded", 5}, Aim{"detections", "padded", 5}, Aim{"features", "bare", 0.8},
                           Aim{"grads/64MiB/1", "bare", 0.8}, Aim{"grads/64MiB/160", "bare", 0.8}}) {
      std::string line = fmt::format("  {:<16}against {:<7}(aim: {:.1f})", aim.workload, aim.baseline, aim.speed);
      const auto theirs = seconds_.find({aim.workload, aim.baseline});
      for (const char* peer : {"direct", "staged"}) {
        const auto ours = seconds_.find({aim.workload, peer});
        if (ours == seconds_.end() || theirs == seconds_.end()) {
          line += fmt::format("   {} not measured", peer);
          continue;
        }
        const double speed = theirs->second / ours->second;
        line += fmt::format("   {} {:.2f}{}", peer, speed,
                            rig_.shares_gpu      ? ""
                            : speed >= aim.speed ? " met"
                                                 : " MISSED");
      }
      rig_.say(line);
    }
  }

  Communicator& control_;
  Rig rig_;
  std::vector<GpuWorkload> workloads_;
  std::map<std::pair<std::string, std::string>, double> seconds_;  // by workload and peer
  nlohmann::json results_;
  std::int64_t wrong_ = 0;
  int failures_ = 0;
};

int run(const std::string& json) {
  Communicator control = Communicator::connect({.timeout = kPartLimit});
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  const std::string lack = first_complaint(control, status != cudaSuccess ? cudaGetErrorString(status)
                                                    : devices == 0        ? "CUDA finds no device"
                                                                          : "");
  if (!lack.empty()) {
    if (control.rank() == 0) fmt::print("dictcomm_gpu_bench: skipped, as there is no GPU ({})\n", lack);
    return 0;
  }
  if (control.size() < 2) throw std::runtime_error("it needs two ranks or more: dictcomm run -n 2 dictcomm_gpu_bench");
  std::signal(SIGALRM, give_up);
  alarm(kPartLimit.count());
  Benchmark benchmark(control);
  const int code = benchmark.run(devices) ? 0 : 1;
  if (control.rank() == 0 && !json.empty()) benchmark.write(json);
  control.barrier();  // a launcher stops rank 0 once another has failed, and it has yet to print
  if (Nccl::has_stalled()) std::_Exit(code);
  return code;
}

}  // namespace
}  // namespace dictcomm::bench

int main(int argc, char** argv) {
  try {
    if (argc != 1 && (argc != 3 || argv[1] != std::string_view("--json")))
      throw std::runtime_error("usage: dictcomm run -n 2 dictcomm_gpu_bench [--json FILE]");
    return dictcomm::bench::run(argc == 3 ? argv[2] : "");
  } catch (const std::exception& error) {
    fmt::print(stderr, "dictcomm_gpu_bench: {}\n", error.what());
    return 1;
  }
}
