#include "transports/device/gpu.hpp"

#include <fmt/format.h>

#include <map>
#include <mutex>

namespace dictcomm::detail {
namespace {

constexpr std::size_t kDevicePoolBytes = std::size_t{512} << 20;
constexpr std::size_t kPinnedPoolBytes = std::size_t{128} << 20;

Platform* replaced_platform = nullptr;

}  // namespace

Platform& platform() { return replaced_platform != nullptr ? *replaced_platform : cuda_platform(); }

void use_platform(Platform& replacement) { replaced_platform = &replacement; }

Gpu& Gpu::open(int index) {
  static std::mutex mutex;
  static auto* const opened = new std::map<int, Gpu*>;
  const std::lock_guard lock(mutex);
  Gpu*& gpu = (*opened)[index];
  if (gpu != nullptr) return *gpu;
  if (const int count = platform().device_count(); index >= count) {
    throw Error(Errc::invalid_argument, fmt::format("there is no cuda:{} among this process's {} devices ({})", index,
                                                    count, platform().description()));
  }
  gpu = new Gpu(index);
  return *gpu;
}

Gpu::Gpu(int index)
    : device_(Device::cuda(index)),
      api_(platform().open(index)),
      scratch_(kDevicePoolBytes, [this](BlockCache::Block block) { api_->free(block.data()); }),
      results_(kDevicePoolBytes, [this](BlockCache::Block block) { api_->free(block.data()); }),
      pinned_(kPinnedPoolBytes, [this](BlockCache::Block block) { api_->free_pinned(block.data()); }) {}

Memory Gpu::take(BlockCache& cache, std::size_t size) {
  size = BlockCache::size_class(size);
  std::byte* data = cache.take(size);
  const bool is_used = data != nullptr;
  if (!is_used) data = &cache == &pinned_ ? api_->allocate_pinned(size) : allocate(size);
  Memory memory(data, [&cache, size](std::byte* block) { cache.give({block, size}); });
  // The last owner's kernels may still be running, on streams that are unknown here. cudaFree waits for them too.
  if (is_used && &cache == &results_) api_->synchronise();
  return memory;
}

std::byte* Gpu::allocate(std::size_t size) {
  if (std::byte* data = api_->allocate(size)) return data;
  scratch_.clear();
  results_.clear();
  if (std::byte* data = api_->allocate(size)) return data;
  throw Error(Errc::limit_exceeded, fmt::format("cuda:{} has no room for {} more bytes", device_.index(), size));
}

}  // namespace dictcomm::detail
