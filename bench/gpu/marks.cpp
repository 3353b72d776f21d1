#include "bench/gpu/marks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "runtime/connect.hpp"
#include "runtime/device/devices.hpp"

namespace dictcomm::bench {
namespace {

constexpr std::size_t kBytes = 64 * kMiB;
constexpr double kBudgetSeconds = 2;

/// One way of getting 64 MiB of fresh values from one rank's buffer to another's.
class Move final : public Contender {
 public:
  /// `action` gives the place where the values have arrived.
  Move(Rig& rig, int from, int to, std::byte* source, std::function<const void*()> action)
      : rig_(rig), from_(from), to_(to), source_(source), action_(std::move(action)) {}

  void prepare(int step) override {
    if (rig_.rank != from_) return;
    std::byte* image = rig_.readback(kBytes);
    fill(field_, from_, step, {image, kBytes});
    rig_.copy(source_, image, kBytes);
    rig_.finish();
  }

  void call() override { arrived_ = action_(); }

  std::size_t count_wrong(int step) override {
    if (rig_.rank != to_) return 0;
    std::byte* image = rig_.readback(kBytes);
    rig_.copy(image, arrived_, kBytes);
    rig_.finish();
    return bench::count_wrong(field_, from_, step, {image, kBytes});
  }

 private:
  Rig& rig_;
  int from_;
  int to_;
  std::byte* source_;
  std::function<const void*()> action_;
  const void* arrived_ = nullptr;
  Field field_ = grads_layout(kBytes, 1)[0];
};

/// What lies beneath a communicator, and a message from rank 0 to rank 1.
struct Wire {
  Wire(const Rig& rig, DevicePath path)
      : group(detail::connect_world(rig.config(path))),
        gpu(detail::Gpu::open(Device::cuda(rig.device))),
        memory(gpu.scratch(kBytes, detail::wait_outside_call)) {
    if (rig.rank == 0) sends.push_back({1, {memory.get(), kBytes}, memory});
    if (rig.rank == 1) receives.push_back({0, {memory.get(), kBytes}, memory});
  }

  /// Gives the waits that follow a deadline of their own.
  detail::Group& restarted() {
    group.start(group.world().settings.timeout);
    return group;
  }

  detail::DeviceLink& link() {
    restarted();
    devices.bind(gpu.device());
    return *devices.link();
  }

  const void* through(detail::DeviceLink& link) {
    restarted();
    link.transfer(sends, receives, kBytes);
    return memory.get();
  }

  detail::Group group;
  detail::Devices devices{group};
  detail::Gpu& gpu;
  detail::Memory memory;
  std::vector<detail::DeviceMessage> sends, receives;
};

std::string rate(const char* what, double seconds) {
  return fmt::format("  {:<38}{:>10.1f} us {:>8.1f} GB/s", what, seconds * 1e6, kBytes / seconds / 1e9);
}

/// Prints a line for each, and gives the number of wrong values.
std::int64_t print(const Rig& rig, const std::vector<const char*>& names, const std::vector<Timing>& timings) {
  std::int64_t wrong = 0;
  for (std::size_t i = 0; i < names.size(); ++i) {
    rig.say(
        fmt::format("{}, {} calls, {} wrong", rate(names[i], timings[i].seconds), timings[i].calls, timings[i].wrong));
    wrong += timings[i].wrong;
  }
  return wrong;
}

const char* judge(bool is_met) { return is_met ? "met" : "MISSED"; }

/// The median time of what `enqueue` adds to the rig's stream.
double time_on_device(const Rig& rig, const std::function<void()>& enqueue) {
  const auto make_event = [] {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "cudaEventCreate");
    return std::shared_ptr<CUevent_st>(event, cudaEventDestroy);
  };
  const auto before = make_event();
  const auto after = make_event();
  std::vector<double> samples;
  for (int i = 0; i < 11; ++i) {
    check(cudaEventRecord(before.get(), rig.stream), "cudaEventRecord");
    enqueue();
    check(cudaEventRecord(after.get(), rig.stream), "cudaEventRecord");
    rig.finish();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, before.get(), after.get()), "cudaEventElapsedTime");
    samples.push_back(milliseconds / 1e3);
  }
  return median(samples);
}

/// The kernels that fill and empty the arena, and the one that reduces from it, take checksums on the way.
void compare_summed_copy(const Rig& rig, Wire& wire) {
  const Buffer target = device_buffer(kBytes);
  check(cudaMemsetAsync(wire.memory.get(), 1, kBytes, rig.stream), "cudaMemsetAsync");
  detail::Queue queue(wire.gpu, rig.stream);
  std::uint64_t checksum = 0;
  const double plain = time_on_device(rig, [&] { rig.copy(target.get(), wire.memory.get(), kBytes); });
  const double summed = time_on_device(rig, [&] {
    queue.summed_move({wire.memory.get(), kBytes}, target.get(), 0, checksum);
    queue.flush();
  });
  // Two halves into a third, in place of one whole into another.
  std::array halves{detail::Queue::Reduction{
      {.recipe = detail::recipe_for(DType::f32, Op::sum, false, false), .output = target.get()},
      kBytes / 2 / sizeof(float),
      {{.elements = wire.memory.get()}, {.elements = wire.memory.get() + kBytes / 2, .position = 0, .merges = 1}},
      &checksum}};
  const double reduced = time_on_device(rig, [&] { static_cast<void>(queue.reduce(halves)); }) * 4 / 3;
  queue.finish();
  rig.say(rate("cudaMemcpy within the GPU, 64 MiB", plain));
  rig.say(rate("copy with a checksum, 64 MiB", summed));
  rig.say(rate("sum with a checksum, as much traffic", reduced));
  const double cost = summed / plain - 1;
  rig.say(fmt::format("  checksums add {:.1f}% (mark: under 10%): {}", cost * 100, judge(cost < 0.1)));
  rig.say(fmt::format("  packing reaches {:.0f}% of the copy's speed, and reducing {:.0f}% (mark: 80%): {}",
                      plain / summed * 100, plain / reduced * 100, judge(plain >= 0.8 * std::max(summed, reduced))));
}

}  // namespace

std::int64_t measure_probe_and_checksums(Rig& rig) {
  Communicator comm = Communicator::connect(rig.config());
  const auto largest = [&comm](double mine) { return comm.all_reduce(mine, {.op = Op::max}).as<double>(); };
  Wire wire(rig, DevicePath::automatic);
  comm.barrier();
  const double start = now();
  const detail::DeviceLink& link = wire.link();
  const double set_up = largest(now() - start);
  // A rank probes its links to one peer after another.
  const double probe = largest(std::chrono::duration<double>(link.probe_time()).count()) / (rig.size - 1);
  if (rig.rank == 0) {
    rig.say("  path from rank 0 to rank 1: " + link.path(1));
    rig.say(fmt::format("  probe: {:.1f} ms a pair (mark: under 200 ms): {}", probe * 1e3, judge(probe < 0.2)));
    rig.say(fmt::format("  the whole set-up, with starting UCX and pinning memory: {:.1f} ms", set_up * 1e3));
    compare_summed_copy(rig, wire);
  }
  Wire forced(rig, DevicePath::direct);
  try {
    detail::DeviceLink& direct = forced.link();
    Move transfer(rig, 0, 1, forced.memory.get(), [&] { return forced.through(direct); });
    return print(rig, {"direct transfer, 64 MiB"}, take_turns(rig, comm, {&transfer}, kBudgetSeconds));
  } catch (const Error& error) {
    if (lacks_direct_path(error)) throw Unavailable(error.what());
    throw;
  }
}

std::int64_t measure_staging(Rig& rig) {
  Communicator comm = Communicator::connect(rig.config(DevicePath::staged));
  Wire wire(rig, DevicePath::staged);
  detail::DeviceLink& link = wire.link();
  const Buffer pinned = pinned_buffer(kBytes);
  std::byte* device = wire.memory.get();
  const auto copy_on = [&rig](int rank, std::byte* to, const std::byte* from) {
    if (rig.rank == rank) check(cudaMemcpy(to, from, kBytes, cudaMemcpyDefault), "cudaMemcpy");
    return to;
  };
  Dict input;
  Dict result;
  input["x"] = Tensor::view(device, DType::f32, {kBytes / sizeof(float)}, {}, Device::cuda(rig.device));

  Move down(rig, 0, 0, device, [&] { return copy_on(0, pinned.get(), device); });
  Move up(rig, 1, 1, pinned.get(), [&] { return copy_on(1, device, pinned.get()); });
  Move transfer(rig, 0, 1, device, [&] { return wire.through(link); });
  Move broadcast(rig, 0, 1, device, [&] {
    result = Dict();
    result = comm.broadcast(input, 0, {.stream = rig.stream});
    rig.finish();
    return result.at("x").as<Tensor>().raw_data();
  });
  const std::vector<Timing> timings = take_turns(rig, comm, {&down, &up, &transfer, &broadcast}, kBudgetSeconds);
  const std::int64_t wrong = print(rig,
                                   {"pinned cudaMemcpy, 64 MiB, to the host", "pinned cudaMemcpy, 64 MiB, to the GPU",
                                    "staged transfer, 64 MiB", "staged broadcast, 64 MiB"},
                                   timings);
  const double copy = std::max(timings[0].seconds, timings[1].seconds);
  for (const auto& [name, seconds] : {std::pair{"transfer", timings[2].seconds}, {"broadcast", timings[3].seconds}}) {
    rig.say(fmt::format("  the staged {} has {:.1f}% of the slower copy's bandwidth (mark: 70%): {}", name,
                        copy / seconds * 100, judge(copy / seconds >= 0.7)));
  }
  return wrong;
}

}  // namespace dictcomm::bench
