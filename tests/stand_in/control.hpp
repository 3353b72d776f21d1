// What a test can learn from the stand-in for the CUDA driver, and do to it. Each process has its own.
#pragma once
#include <dlfcn.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace dictcomm::stand_in {

/// All have peer access to each other, but for the last.
inline constexpr int kDevices = 4;
inline constexpr int kDeviceWithoutPeers = kDevices - 1;

/// What is wrong with copies between two processes' devices, and with a kernel's reads of another's. Either end may
/// make the copy, so give both the same.
struct LinkFault {
  enum class Kind {
    none,
    zeros,
    garbage,
    one_bit,  ///< of the last byte is flipped
    stale,    ///< the destination keeps what it held
    nothing,  ///< the copy does not end while this fault lasts
  };
  Kind kind = Kind::none;
  std::optional<int> from{};  ///< only what leaves this device
  std::optional<int> to{};    ///< only what reaches this device
  std::size_t above = 0;      ///< only copies, or launches that read the peer, of more bytes
  bool spares_copies = false;
  int spared_launches = 0;  ///< the next so many that read a peer
};

struct Settings {
  int devices = kDevices;
  LinkFault fault{};
  /// Device memory runs out after this many more allocations.
  std::optional<int> allocations_left{};
  bool can_register = true;  ///< whether existing host memory can be pinned
  /// Otherwise what a kernel writes to pinned memory arrives as zeros, and a task that lies there ends the process.
  bool kernels_reach_pinned = true;
  // In bytes a second. At 0, a copy takes no time of its own.
  double host_link_speed = 0;
  double peer_link_speed = 0;
  double peer_link_latency = 0;  ///< in seconds
};

struct Counts {
  std::int64_t inits = 0;
  std::array<std::int64_t, kDevices> contexts{};  ///< made
  std::array<std::int64_t, kDevices> calls{};     ///< that used the device's context
  std::int64_t flag_changes = 0;                  ///< calls of cuCtxSetFlags
  std::int64_t launches = 0;
  std::int64_t copies = 0;
  std::int64_t waits = 0;           ///< for one event or stream; polling until it is done counts once
  std::int64_t blocking_waits = 0;  ///< those that hold the thread, with no limit; a pageable copy is one
  std::int64_t device_waits = 0;    ///< calls that hold the thread until the whole device is idle
  std::int64_t allocations = 0;     ///< of device or pinned memory
  std::int64_t device_bytes = 0;    ///< allocated now
  std::int64_t mappings = 0;        ///< of other processes' memory, ever made
  std::int64_t mapped_bytes = 0;    ///< now
  std::int64_t ipc_bytes = 0;       ///< copied to or from such memory, or read there by kernels
  std::int64_t spoiled_copies = 0;  ///< or launches
};

struct Control {
  Counts (*counts)();
  Settings (*settings)();
  void (*change)(const Settings& settings);
};

/// Null on a real driver.
inline const Control* control() {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver != nullptr ? static_cast<const Control*>(dlsym(driver, "dictcomm_stand_in")) : nullptr;
}

}  // namespace dictcomm::stand_in
