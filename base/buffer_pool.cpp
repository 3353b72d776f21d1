#include "base/buffer_pool.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdint>
#include <new>

#include "base/block_cache.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kSmallestPooled = std::size_t{32} << 10;
constexpr std::size_t kHugePage = std::size_t{2} << 20;

BlockCache& pool() {
  // Never destroyed, since a tensor in a static variable may outlive any other.
  static BlockCache* const cache = [] {
    pthread_atfork([] { pool().mutex().lock(); }, [] { pool().mutex().unlock(); }, [] { pool().mutex().unlock(); });
    return new BlockCache(kHostPoolBytes, [](BlockCache::Block block) { munmap(block.data(), block.size()); });
  }();
  return *cache;
}

std::byte* map_pages(std::size_t size) {
  // The idle buffers do not fit what is wanted now. They stay, but a kernel that is short of memory may take their
  // pages, where it would otherwise kill the process.
  pool().visit_new([](BlockCache::Block block) { madvise(block.data(), block.size(), MADV_FREE); });
  const auto map = [size] { return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); };
  void* data = map();
  if (data == MAP_FAILED) {
    pool().clear();
    data = map();
  }
  if (data == MAP_FAILED) throw std::bad_alloc();
  if (size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);
  return static_cast<std::byte*>(data);
}

}  // namespace

Buffer allocate_buffer(std::size_t size) {
  if (size < kSmallestPooled) {
    // One plain allocation holds the count and the bytes; aligned ones take malloc's slow path.
    const auto block = std::make_shared_for_overwrite<std::byte[]>(size + kAlignment);
    const auto address = reinterpret_cast<std::uintptr_t>(block.get());
    return {block, block.get() + (round_up(address, kAlignment) - address)};
  }
  if (size > SIZE_MAX / 2) throw std::bad_alloc();
  size = BlockCache::size_class(size);
  std::byte* idle = pool().take(size);
  return {idle != nullptr ? idle : map_pages(size), [size](std::byte* data) { pool().give({data, size}); }};
}

std::unique_ptr<std::byte[]> allocate_bytes(std::size_t size) {
  std::unique_ptr<std::byte[]> bytes(new (std::nothrow) std::byte[size]);
  if (bytes) return bytes;
  pool().clear();
  return std::unique_ptr<std::byte[]>(new std::byte[size]);
}

void set_host_pool_bytes(std::size_t bytes) { pool().set_cap(bytes); }

void clear_host_pool(std::size_t kept) { pool().clear(kept); }

}  // namespace dictcomm::detail
