// Small calls rest on kernels that read and write pinned host memory, so that is not trusted unseen either.
#include <algorithm>

#include "base/hash.hpp"
#include "transports/cuda/queue.hpp"

namespace dictcomm::detail {

/// One kernel carries a pattern from pinned memory to the device, and another from there to poisoned pinned memory.
void Queue::probe_pinned(Gpu& gpu, const Waiter& waiter) {
  constexpr std::size_t kWords = 512;
  constexpr std::size_t kBytes = kWords * sizeof(std::uint64_t);
  const DeviceStream stream(gpu.api());
  Queue queue(gpu, stream.get(), waiter, Unprobed());
  const Memory pinned = gpu.pinned(2 * kBytes);
  const std::span words(reinterpret_cast<std::uint64_t*>(queue.keep(pinned)), 2 * kWords);
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = mix_hash(kWords, i) | 1;
  std::byte* const device = queue.keep(queue.scratch(kBytes));
  queue.move(pinned.get(), device, kBytes);
  queue.flush();
  queue.move(device, pinned.get() + kBytes, kBytes);
  queue.finish();
  gpu.set_pinned_access(std::ranges::equal(words.first(kWords), words.last(kWords)) ? Gpu::PinnedAccess::sound
                                                                                    : Gpu::PinnedAccess::faulty);
}

}  // namespace dictcomm::detail
