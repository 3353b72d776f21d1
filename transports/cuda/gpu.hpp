#pragma once
#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "base/block_cache.hpp"
#include "transports/cuda/deferred_frees.hpp"
#include "transports/cuda/reservation.hpp"

namespace dictcomm::detail {

/// One device and its pools of memory. It lasts as long as the process, as tensors outlive communicators.
/// Whatever finds no memory throws `limit_exceeded`.
class Gpu {
 public:
  static constexpr std::size_t kPoolBytes = std::size_t{512} << 20;  ///< until it is set

  /// Throws `invalid_argument` if there is no such device.
  static Gpu& open(Device device);
  /// Those that this process has opened, and not its parent.
  static std::vector<Gpu*> opened();
  /// For each device, the most idle scratch memory; and the most that dropped results hold before they are collected.
  static void set_pool_bytes(std::size_t bytes);

  Device device() const { return device_; }
  Accelerator& api() { return *api_; }
  /// A stream of dictcomm's own, for async calls, which must not queue behind the caller's later work.
  Stream background_stream() const { return background_stream_.get(); }
  /// Returns at once after the first time.
  void load_kernels(const Waiter& waiter);

  /// Whether kernels can read and write pinned memory. The first Queue finds out.
  enum class PinnedAccess { unknown, sound, faulty };
  PinnedAccess pinned_access() const { return pinned_access_; }
  void set_pinned_access(PinnedAccess found) { pinned_access_ = found; }

  /// Device memory for a call's own use. Let go of it only once no work on it is pending.
  Memory scratch(std::size_t size, const Waiter& waiter);
  /// The same, but null if there is no room right now.
  Memory try_scratch(std::size_t size, const Waiter& waiter);
  /// Pinned host memory, on the terms of scratch().
  Memory pinned(std::size_t size);
  /// Pinned memory that may be let go of while work on it is pending.
  Memory lasting_pinned(std::size_t size);
  /// Device memory that peers may map, on the same terms; null if there is no room. Nobody can tell when they have
  /// all unmapped it, so it is never freed, and serves the next communicator instead.
  Memory arena(std::size_t size);

  /// Device memory to hand to the caller, who may let go of it while kernels on any stream still use it. It comes from
  /// `allocator` if that is set and gives any, and is for use after the work in `stream`.
  Memory result(std::size_t size, const Waiter& waiter, const DeviceAllocator& allocator = {}, Stream stream = {});
  /// Takes back the results that have been dropped, as far as kernels have done with them. True if that is all.
  bool collect() { return deferred_.collect(); }
  /// Lets other allocators have the idle scratch memory.
  void free_idle(const Waiter& waiter);
  /// Turns scratch memory into that.
  Memory hand_over(Memory memory, std::size_t size);

 private:
  Gpu(Device device, std::size_t pool_bytes);
  void make_room(const Waiter& waiter);
  Memory ask(const DeviceAllocator& allocator, std::size_t size, Stream stream) const;

  unsigned forks_;
  Device device_;
  std::unique_ptr<Accelerator> api_;
  DeviceStream background_stream_{*api_};
  DeviceStream memory_stream_{*api_};  // holds only allocations, so they wait for nothing
  BlockCache scratch_;
  BlockCache pinned_{SIZE_MAX, {}};
  BlockCache arenas_{SIZE_MAX, {}};
  DeferredFrees deferred_;
  std::mutex lasting_mutex_;
  Reservation lasting_;
  std::mutex loading_mutex_;
  Condition loading_;  // empty again after a failure
  std::atomic<PinnedAccess> pinned_access_ = PinnedAccess::unknown;
  std::atomic<bool> has_kernels_ = false;
};

}  // namespace dictcomm::detail
