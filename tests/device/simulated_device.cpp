#include "tests/device/simulated_device.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <vector>

#include "tests/device/forwarding_transport.hpp"
#include "transports/ucx/ucx_transport.hpp"

namespace dictcomm::test {
namespace {

using namespace detail;  // NOLINT(google-build-using-namespace): this implements its interfaces

constexpr int kDevices = 3;
constexpr unsigned kThreads = 3;
constexpr std::size_t kGuardBytes = 64 << 10;  // a whole number of pages

/// Misuse ends the process, as an exception could be taken for one that a test expects.
void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "simulated device: %s\n", what);
  std::abort();
}

/// Ranges of memory, by their first byte.
struct Blocks : std::map<std::byte*, std::size_t, std::less<>> {
  /// The one that holds `data`, or an empty one.
  std::span<std::byte> around(const void* data) const {
    const auto* byte = static_cast<const std::byte*>(data);
    auto after = upper_bound(byte);
    if (after == begin()) return {};
    const auto [first, size] = *--after;
    return {first, byte < first + size ? size : 0};
  }
};

class SimulatedDevice;
std::vector<SimulatedDevice*> current;  // the stack of enter()

class SimulatedDevice final : public Accelerator {
 public:
  explicit SimulatedDevice(int index) : index_(index) {}

  int index() const { return index_; }
  std::string name() const override { return "simulated device " + std::to_string(index_); }
  void enter() override { current.push_back(this); }
  void leave() noexcept override {
    require(!current.empty() && current.back() == this, "leave() does not match enter()");
    current.pop_back();
  }

  std::byte* allocate(std::size_t size) override {
    void* data = mmap(nullptr, size + kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return nullptr;
    memory_[static_cast<std::byte*>(data)] = size;
    run([&] { std::memset(reach(static_cast<std::byte*>(data), size), 0xcd, size); });
    return static_cast<std::byte*>(data);
  }
  void free(std::byte* data) noexcept override { munmap(data, forget(memory_, data) + kGuardBytes); }

  std::byte* allocate_pinned(std::size_t size) override {
    auto* data = new std::byte[size];
    std::memset(data, 0xdc, size);
    pin({data, size});
    return data;
  }
  void free_pinned(std::byte* data) noexcept override {
    unpin(data);
    delete[] data;
  }
  bool pin(std::span<std::byte> memory) override { return pinned_.emplace(memory.data(), memory.size()).second; }
  void unpin(std::byte* data) noexcept override { forget(pinned_, data); }

  Stream create_stream() override {
    const auto lane = std::make_shared<Lane>();
    auto* const handle = reinterpret_cast<CUstream_st*>(lane.get());
    lanes_[handle] = lane;
    return handle;
  }
  void destroy_stream(Stream stream) noexcept override {
    if (!lane(stream)->work.empty()) orphans_.push_back(lane(stream));
    lanes_.erase(stream.handle);
  }
  Event create_event() override { return new Mark; }
  void destroy_event(Event event) noexcept override { delete static_cast<Mark*>(event); }
  void record(Event event, Stream stream) override {
    *static_cast<Mark*>(event) = {lane(stream), lane(stream)->done + lane(stream)->work.size()};
  }
  bool is_done(Event event) override {
    Mark& mark = *static_cast<Mark*>(event);
    if (!mark.lane || mark.lane->done >= mark.position) return true;
    if (!std::exchange(mark.was_polled, true)) return false;
    while (mark.lane->done < mark.position) step(*mark.lane);
    return true;
  }
  void synchronise() override {
    for (const auto& [handle, lane] : lanes_) orphans_.push_back(lane);
    for (const auto& lane : std::exchange(orphans_, {})) {
      while (!lane->work.empty()) step(*lane);
    }
  }

  void copy(void* to, const void* from, std::size_t size, Stream stream) override {
    lane(stream)->work.emplace_back([=, this] { copy_any(to, from, size); });
  }
  // Tasks run backwards, as nothing may depend on their order.
  void launch_moves(const Move* moves, std::size_t count, Stream stream) override {
    launch(stream, count, [=, this](std::size_t i) {
      const Move& move = *reach(moves + i);
      const auto bits = reinterpret_cast<std::uintptr_t>(reach(move.from)) |  //
                        reinterpret_cast<std::uintptr_t>(reach(move.to));
      require(bits % move.unit == 0, "a move is misaligned");
      for (unsigned thread = 0; thread < kThreads; ++thread) run_move(move, thread, kThreads);
    });
  }
  void launch_reduce(Wide wide, const ReduceTask* tasks, std::size_t count, Stream stream) override {
    launch(stream, count, [=, this](std::size_t i) {
      const ReduceTask& task = *reach(tasks + i);
      for (const Operand& operand : std::span(reach(task.operands), task.operand_count)) reach(operand.elements);
      if (task.output != nullptr) reach(task.output);
      reach(task.found, task.operand_count + 1);
      with_wide_type(wide, [&task]<class W>(W /*zero*/) {
        for (unsigned thread = 0; thread < kThreads; ++thread) run_reduce<W>(task, thread, kThreads);
      });
    });
  }
  void launch_checksum(const Words* data, std::size_t count, std::uint64_t* parts, Stream stream) override {
    require(reinterpret_cast<std::uintptr_t>(data) % alignof(Words) == 0, "a checksum's data is misaligned");
    launch(stream, kChecksumParts, [=, this](std::size_t i) {
      *reach(parts + i) = run_checksum(reach(data, count), count, static_cast<unsigned>(i), kChecksumParts);
    });
  }

  /// Past all streams. `own` is this device's memory, and one of the two ends.
  void copy_directly(void* to, const void* from, std::size_t size, const void* own) {
    require(!memory_.around(own).empty(), "the direct transport was given memory that is not the device's");
    run([&] { copy_any(to, from, size); });
  }

 private:
  struct Lane {
    std::deque<std::function<void()>> work;
    std::size_t done = 0;
  };
  struct Mark {
    std::shared_ptr<Lane> lane;
    std::size_t position = 0;
    bool was_polled = false;
  };

  const std::shared_ptr<Lane>& lane(Stream stream) const {
    require(lanes_.contains(stream.handle), "the stream is not one of this device's");
    return lanes_.at(stream.handle);
  }

  void launch(Stream stream, std::size_t count, const std::function<void(std::size_t)>& task) {
    require(count != 0, "a kernel has no blocks");
    lane(stream)->work.emplace_back([=] {
      for (std::size_t i = count; i-- > 0;) task(i);
    });
  }

  void step(Lane& lane) {
    run(lane.work.front());
    lane.work.pop_front();
    ++lane.done;
  }

  void run(const std::function<void()>& work) {
    work();
    for (const auto& [data, size] : std::exchange(open_, {})) mprotect(data, size, PROT_NONE);
  }

  /// Opens the block that holds these elements, until the end of run().
  template <class T>
  T* reach(T* data, std::size_t count = 1) {
    std::span<std::byte> block = memory_.around(data);
    if (block.empty()) {
      block = pinned_.around(data);
    } else if (open_.emplace(block.data(), block.size()).second) {
      require(mprotect(block.data(), block.size(), PROT_READ | PROT_WRITE) == 0, "mprotect failed");
    }
    require(!block.empty(), "a kernel uses memory that is neither this device's nor pinned");
    require(reinterpret_cast<const std::byte*>(data + count) <= block.data() + block.size(),
            "work runs past the end of its memory");
    return data;
  }

  void copy_any(void* to, const void* from, std::size_t size) {
    for (const void* end : std::array<const void*, 2>{to, from}) {
      if (!memory_.around(end).empty() || !pinned_.around(end).empty()) reach(static_cast<const std::byte*>(end), size);
    }
    std::memcpy(to, from, size);
  }

  std::size_t forget(Blocks& blocks, std::byte* data) {
    synchronise();
    require(blocks.contains(data), "memory is given back twice, or to the wrong device");
    return blocks.extract(data).mapped();
  }

  int index_;
  Blocks memory_;
  Blocks pinned_;
  Blocks open_;
  std::map<CUstream_st*, std::shared_ptr<Lane>> lanes_{{nullptr, std::make_shared<Lane>()}};
  std::vector<std::shared_ptr<Lane>> orphans_;  // destroyed with work to do
};

SimulatedDevice& current_one() {
  require(!current.empty(), "the direct transport is used with no device current");
  return *current.back();
}

class BounceTransport final : public ForwardingTransport {
 public:
  using ForwardingTransport::ForwardingTransport;

  void send(int peer, std::span<const ByteView> parts) override {
    require(parts.size() == 1, "device memory cannot be sent in parts");
    Bytes& bounce = outgoing_.emplace_back(parts[0].size());
    current_one().copy_directly(bounce.data(), parts[0].data(), bounce.size(), parts[0].data());
    inner_->send(peer, std::array{ByteView(bounce)});
  }

  void receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> owner) override {
    incoming_.push_back({into, std::make_shared<Bytes>(into.size()), std::move(owner)});
    inner_->receive(peer, *incoming_.back().bounce, incoming_.back().bounce);
  }

  Progress progress() override {
    SimulatedDevice& device = current_one();
    const Progress progress = inner_->progress();
    if (progress != Progress::done) return progress;
    for (const Incoming& message : std::exchange(incoming_, {}))
      device.copy_directly(message.into.data(), message.bounce->data(), message.into.size(), message.into.data());
    outgoing_.clear();
    return progress;
  }

 private:
  struct Incoming {
    std::span<std::byte> into;
    std::shared_ptr<Bytes> bounce;
    std::shared_ptr<const void> owner;
  };

  std::list<Bytes> outgoing_;
  std::vector<Incoming> incoming_;
};

class SimulatedPlatform final : public Platform {
 public:
  int device_count() override { return kDevices; }
  std::string description() override { return "simulated"; }
  std::optional<int> current_device() override {
    return current.empty() ? std::nullopt : std::optional(current.back()->index());
  }
  std::unique_ptr<Accelerator> open(int index) override { return std::make_unique<SimulatedDevice>(index); }
  std::unique_ptr<Transport> direct_transport(const UcxOptions& options) override {
    current_one();
    return std::make_unique<BounceTransport>(make_ucx_transport(options));
  }
};

}  // namespace

detail::Platform& simulated_platform() {
  static SimulatedPlatform simulated;
  return simulated;
}

}  // namespace dictcomm::test
