#include "runtime/device/memory.hpp"

#include <sys/resource.h>

#include <mutex>

#include "base/buffer_pool.hpp"
#include "base/limits.hpp"
#include "transports/cuda/gpu.hpp"

namespace dictcomm {
namespace detail {
namespace {

// Dropped results are taken back once the device has been seen to finish its work, which an idle one does at once.
constexpr std::chrono::milliseconds kWaitForIdle(10);

std::mutex mutex;
int users = 0;

/// The program's own allocations cannot make the pool give way, so most of the memory is left to them.
std::uint64_t default_host_bytes(const World& world) {
  std::uint64_t share = memory_limit() / std::ranges::count(world.hosts, world.hosts[world.rank]);
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0) share = std::min<std::uint64_t>(share, limit.rlim_cur);
  }
  return std::min<std::uint64_t>(kHostPoolBytes, share / 4);
}

}  // namespace

PoolUse::PoolUse(const World& world) {
  const std::lock_guard lock(mutex);
  const bool is_first = users++ == 0;
  if (!is_first && !world.settings.pool_bytes) return;
  set_host_pool_bytes(world.settings.pool_bytes ? *world.settings.pool_bytes : default_host_bytes(world));
  Gpu::set_pool_bytes(world.settings.pool_bytes.value_or(Gpu::kPoolBytes));
}

PoolUse::~PoolUse() {
  const std::lock_guard lock(mutex);
  if (--users != 0) return;
  set_host_pool_bytes(0);
  try {
    release_memory();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed keeps its memory
  }
}

}  // namespace detail

void release_memory() {
  detail::clear_host_pool();
  for (detail::Gpu* gpu : detail::Gpu::opened()) {
    detail::wait_briefly([gpu] { return gpu->collect(); }, detail::kWaitForIdle);
    gpu->free_idle(detail::wait_outside_call);
  }
}

}  // namespace dictcomm
