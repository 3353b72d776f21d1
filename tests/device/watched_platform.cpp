#include <algorithm>
#include <random>
#include <vector>

#include "tests/device/forwarding_transport.hpp"
#include "tests/device/simulated_device.hpp"
#include "transports/device/gpu.hpp"

namespace dictcomm::test {
namespace {

using namespace detail;  // NOLINT(google-build-using-namespace): this implements its interfaces
using Kind = LinkFault::Kind;

class CountedDevice final : public Accelerator {
 public:
  CountedDevice(std::unique_ptr<Accelerator> inner, WatchedPlatform::Use& use) : inner_(std::move(inner)), use_(use) {}

  std::string name() const override { return inner_->name(); }
  void enter() override { counted().enter(); }
  void leave() noexcept override { counted().leave(); }
  std::byte* allocate(std::size_t size) override { return counted().allocate(size); }
  void free(std::byte* data) noexcept override { counted().free(data); }
  std::byte* allocate_pinned(std::size_t size) override { return counted().allocate_pinned(size); }
  void free_pinned(std::byte* data) noexcept override { counted().free_pinned(data); }
  bool pin(std::span<std::byte> memory) override { return counted().pin(memory); }
  void unpin(std::byte* data) noexcept override { counted().unpin(data); }
  Stream create_stream() override { return counted().create_stream(); }
  void destroy_stream(Stream stream) noexcept override { counted().destroy_stream(stream); }
  Event create_event() override { return counted().create_event(); }
  void destroy_event(Event event) noexcept override { counted().destroy_event(event); }
  void record(Event event, Stream stream) override { counted().record(event, stream); }
  bool is_done(Event event) override { return counted().is_done(event); }
  void synchronise() override { counted().synchronise(); }

  void copy(void* to, const void* from, std::size_t size, Stream stream) override {
    ++use_.copies;
    counted().copy(to, from, size, stream);
  }
  void launch_moves(const Move* moves, std::size_t count, Stream stream) override {
    ++use_.launches;
    counted().launch_moves(moves, count, stream);
  }
  void launch_reduce(Wide wide, const ReduceTask* tasks, std::size_t count, Stream stream) override {
    ++use_.launches;
    counted().launch_reduce(wide, tasks, count, stream);
  }
  void launch_checksum(const Words* data, std::size_t count, std::uint64_t* parts, Stream stream) override {
    ++use_.launches;
    counted().launch_checksum(data, count, parts, stream);
  }

 private:
  Accelerator& counted() {
    ++use_.calls;
    return *inner_;
  }

  std::unique_ptr<Accelerator> inner_;
  WatchedPlatform::Use& use_;
};

/// Lets each message arrive, and writes over it before saying so.
class FaultyTransport final : public ForwardingTransport {
 public:
  FaultyTransport(std::unique_ptr<Transport> inner, WatchedPlatform& platform, Accelerator& device)
      : ForwardingTransport(std::move(inner)), platform_(platform), device_(device) {}

  void send(int peer, std::span<const ByteView> parts) override {
    if (fate(rank_, peer, parts[0].size()) != Kind::nothing) inner_->send(peer, parts);
  }

  void receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> owner) override {
    const Kind kind = fate(peer, rank_, into.size());
    if (kind != Kind::none && kind != Kind::nothing) {
      Bytes& bytes = spoiled_.emplace_back(Spoiled{kind, into, Bytes(into.size())}).bytes;
      if (kind == Kind::stale) copy_now(device_, bytes.data(), into.data(), into.size());
      if (kind == Kind::garbage) std::ranges::generate(bytes, [this] { return static_cast<std::byte>(noise_() >> 8); });
    }
    inner_->receive(peer, into, std::move(owner));
  }

  Progress progress() override {
    const Progress progress = inner_->progress();
    if (progress != Progress::done) return progress;
    for (auto& [kind, into, bytes] : std::exchange(spoiled_, {})) {
      if (kind == Kind::one_bit) {
        copy_now(device_, bytes.data(), into.data(), into.size());
        bytes.back() ^= std::byte{0x80};
      }
      copy_now(device_, into.data(), bytes.data(), into.size());
    }
    return progress;
  }

 private:
  struct Spoiled {
    Kind kind;
    std::span<std::byte> into;
    Bytes bytes;
  };

  Kind fate(int from, int to, std::size_t size) {
    const LinkFault& fault = platform_.fault;
    ++platform_.direct_messages;
    if (fault.kind == Kind::none || fault.from.value_or(from) != from || fault.to.value_or(to) != to ||
        size <= fault.above) {
      return Kind::none;
    }
    ++platform_.spoiled_messages;
    return fault.kind;
  }

  WatchedPlatform& platform_;
  Accelerator& device_;
  std::vector<Spoiled> spoiled_;
  std::minstd_rand noise_;
};

}  // namespace

int WatchedPlatform::device_count() {
  ++queries;
  return has_devices ? inner_.device_count() : 0;
}

std::optional<int> WatchedPlatform::current_device() {
  ++queries;
  return has_devices ? inner_.current_device() : std::nullopt;
}

std::unique_ptr<Accelerator> WatchedPlatform::open(int index) {
  std::unique_ptr<Accelerator> device = inner_.open(index);
  opened_[index] = device.get();
  ++use[index].contexts;
  return std::make_unique<CountedDevice>(std::move(device), use[index]);
}

std::unique_ptr<Transport> WatchedPlatform::direct_transport(const UcxOptions& options) {
  std::unique_ptr<Transport> transport =
      fault.kind != Kind::no_cuda_in_ucx ? inner_.direct_transport(options) : nullptr;
  if (!transport) return nullptr;
  return std::make_unique<FaultyTransport>(std::move(transport), *this,
                                           *opened_.at(inner_.current_device().value_or(-1)));
}

void copy_now(Accelerator& device, void* to, const void* from, std::size_t size) {
  const DeviceStream stream(device);
  DeviceEvent copied(device);
  device.copy(to, from, size, stream.get());
  copied.record(stream.get());
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!copied.is_done()) {
    if (std::chrono::steady_clock::now() > deadline) throw Error(Errc::device, "a test's own copy never finished");
  }
}

}  // namespace dictcomm::test
