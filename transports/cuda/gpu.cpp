#include "transports/cuda/gpu.hpp"

#include <fmt/format.h>

#include <bit>
#include <map>
#include <mutex>

#include "base/process.hpp"
#include "base/quarantine.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kSmallestPinned = 4096;
constexpr std::size_t kLastingBytes = 256 << 10;
// How long a rank that is out of memory gives the program's kernels to finish with earlier results.
constexpr std::chrono::seconds kWaitForRoom(1);

/// A block from the cache, or else from `allocate`, that goes back to the cache. Null if there is neither.
Memory take(BlockCache& cache, std::size_t size, const std::function<std::byte*()>& allocate) {
  std::byte* data = cache.take(size);
  if (data == nullptr) data = allocate();
  if (data == nullptr) return nullptr;
  return {data, [&cache, size](std::byte* block) { cache.give({block, size}); }};
}

struct Registry {
  std::mutex mutex;
  std::map<int, Gpu*> opened;  // null where that failed
  std::size_t pool_bytes = Gpu::kPoolBytes;
};

Registry& registry() {
  static auto* const all = new Registry;
  return *all;
}

}  // namespace

std::vector<Gpu*> Gpu::opened() {
  const std::lock_guard lock(registry().mutex);
  std::vector<Gpu*> gpus;
  for (const auto& [index, gpu] : registry().opened) {
    if (gpu != nullptr && gpu->forks_ == fork_count()) gpus.push_back(gpu);
  }
  return gpus;
}

void Gpu::set_pool_bytes(std::size_t bytes) {
  {
    const std::lock_guard lock(registry().mutex);
    registry().pool_bytes = bytes;
  }
  for (Gpu* gpu : opened()) {
    gpu->scratch_.set_cap(bytes);
    gpu->deferred_.set_cap(bytes);
  }
}

Gpu& Gpu::open(Device device) {
  const int index = device.index();
  const std::lock_guard lock(registry().mutex);
  Gpu*& gpu = registry().opened[index];
  if (gpu != nullptr) return *gpu;
  if (const int count = device_count(); index >= count) {
    throw Error(Errc::invalid_argument, fmt::format("there is no cuda:{} among this process's {} devices ({})", index,
                                                    count, describe_devices()));
  }
  gpu = new Gpu(device, registry().pool_bytes);
  return *gpu;
}

Gpu::Gpu(Device device, std::size_t pool_bytes)
    : forks_(fork_count()),
      device_(device),
      api_(open_device(device.index())),
      scratch_(pool_bytes, [this](BlockCache::Block block) { api_->free(block.data(), memory_stream_.get()); }),
      deferred_(*api_, pool_bytes) {}

void Gpu::load_kernels(const Waiter& waiter) {
  if (has_kernels_.load(std::memory_order_acquire)) return;
  std::unique_lock lock(loading_mutex_);
  if (!loading_) loading_ = run_aside([this] { api_->load_kernels(); });
  const Condition is_loaded = loading_;
  lock.unlock();
  try {
    waiter([&] {
      try {
        return is_loaded();
      } catch (const Error&) {
        const std::lock_guard again(loading_mutex_);
        loading_ = nullptr;
        throw;
      }
    });
  } catch (const Error& error) {
    if (error.code() != Errc::timeout) throw;
    throw Error(Errc::timeout,
                fmt::format("{}: CUDA loads dictcomm's kernels only once the running ones have ended, so use cuda:{} "
                            "with dictcomm once before starting one that waits for it",
                            error.what(), device_.index()),
                error.ranks());
  }
  has_kernels_.store(true, std::memory_order_release);
}

Memory Gpu::try_scratch(std::size_t size, const Waiter& waiter) {
  size = BlockCache::size_class(size);
  return take(scratch_, size, [&] {
    std::byte* const data = api_->allocate(size, memory_stream_.get());
    if (data != nullptr) waiter(api_->end_of(memory_stream_.get()));
    return data;
  });
}

Memory Gpu::scratch(std::size_t size, const Waiter& waiter) {
  if (Memory memory = try_scratch(size, waiter)) return memory;
  make_room(waiter);
  if (Memory memory = try_scratch(size, waiter)) return memory;
  free_idle(waiter);
  if (Memory memory = try_scratch(size, waiter)) return memory;
  throw Error(Errc::limit_exceeded, fmt::format("cuda:{} has no room for {} more bytes", device_.index(), size));
}

void Gpu::make_room(const Waiter& waiter) {
  wait_briefly([this] { return deferred_.collect(); }, kWaitForRoom, waiter);
}

void Gpu::free_idle(const Waiter& waiter) {
  scratch_.clear();
  waiter(api_->end_of(memory_stream_.get()));
  api_->trim();
}

Memory Gpu::pinned(std::size_t size) {
  size = std::bit_ceil(std::max(size, kSmallestPinned));  // few sizes, as these blocks stay for good
  return take(pinned_, size, [&] { return api_->allocate_pinned(size); });
}

// Asking whether the device has done with a block takes an event, so many calls share one block.
Memory Gpu::lasting_pinned(std::size_t size) {
  const std::lock_guard lock(lasting_mutex_);
  if (Memory part = lasting_.take(size)) return part;
  const std::size_t bytes = std::max(size, kLastingBytes);
  lasting_ = {hand_over(pinned(bytes), bytes), bytes};
  return lasting_.take(size);
}

Memory Gpu::arena(std::size_t size) {
  return take(arenas_, size, [&] { return api_->allocate_shareable(size); });
}

Memory Gpu::result(std::size_t size, const Waiter& waiter, const DeviceAllocator& allocator, Stream stream) {
  deferred_.collect();
  Memory memory;
  try {
    memory = ask(allocator, size, stream);
  } catch (const Error& error) {
    if (error.code() != Errc::limit_exceeded) throw;
    make_room(waiter);
    free_idle(waiter);
    memory = ask(allocator, size, stream);
  }
  return hand_over(memory ? std::move(memory) : scratch(size, waiter), size);
}

Memory Gpu::ask(const DeviceAllocator& allocator, std::size_t size, Stream stream) const {
  std::shared_ptr<void> memory;
  try {
    if (allocator && size != 0) memory = allocator(size, device_, stream);
  } catch (const std::exception& error) {
    throw Error(Errc::limit_exceeded, fmt::format("the allocator has no room for {} more bytes on cuda:{}: {}", size,
                                                  device_.index(), error.what()));
  }
  if (reinterpret_cast<std::uintptr_t>(memory.get()) % sizeof(Words) != 0)
    throw Error(Errc::invalid_argument, fmt::format("the allocator must align its memory to {} bytes", sizeof(Words)));
  return std::static_pointer_cast<std::byte>(memory);
}

Memory Gpu::hand_over(Memory memory, std::size_t size) {
  std::byte* const data = memory.get();
  return {data, [this, size, memory = std::move(memory), forks = fork_count()](std::byte* /*data*/) mutable {
            forks == fork_count() ? deferred_.add(std::move(memory), BlockCache::size_class(size))
                                  : keep_forever(std::move(memory));
          }};
}

}  // namespace dictcomm::detail
