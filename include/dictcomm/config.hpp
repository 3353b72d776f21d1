#pragma once
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <dictcomm/bytes.hpp>
#include <dictcomm/export.hpp>

namespace dictcomm {

using Timeout = std::optional<std::chrono::milliseconds>;

/// How device memory travels between ranks. Where ranks differ, the first of these applies on all.
enum class DevicePath : std::uint64_t {
  staged,     ///< through pinned host memory
  automatic,  ///< directly where that is seen to work, and otherwise staged
  direct      ///< directly, or else the call fails with `device`
};

/// What goes to stderr. Each level includes those before it.
enum class LogLevel {
  off,
  warn,  ///< warnings, unless Config::on_warning takes them
  info,  ///< how each rank is connected, and each call that fails
  debug  ///< a line for each call
};

/// How to connect. An unset field comes from its variable, then from the launcher, then from its default.
struct Config {
  std::optional<int> rank{};  ///< DICTCOMM_RANK
  std::optional<int> size{};  ///< DICTCOMM_SIZE
  /// DICTCOMM_RENDEZVOUS: "host:port", where rank 0 listens, or "@name" for ranks that share a host.
  std::string rendezvous{};
  /// The caller's own bootstrap, in place of a rendezvous: returns what each rank passed, in rank order.
  /// It needs `rank` and `size`, and is called a few times, during connect() only.
  std::function<std::vector<Bytes>(std::span<const std::byte>)> all_gather_bytes{};
  Timeout timeout{};          ///< DICTCOMM_TIMEOUT: the deadline of each call; 30 minutes
  Timeout connect_timeout{};  ///< DICTCOMM_CONNECT_TIMEOUT: the deadline of connect(); `timeout`
  std::string token{};        ///< DICTCOMM_TOKEN: the rendezvous admits only ranks that give the same one

  // Limits, checked before allocating. Where ranks differ, the smallest applies on all; but in gather(),
  // the others' values count only against the root's.
  std::optional<std::uint64_t> max_depth{};    ///< DICTCOMM_MAX_DEPTH: levels of nesting; 128
  std::optional<std::uint64_t> max_entries{};  ///< DICTCOMM_MAX_ENTRIES: values in one call; 100 million
  std::optional<std::uint64_t> max_bytes{};    ///< DICTCOMM_MAX_BYTES: bytes in one call; the host's or cgroup's memory

  /// DICTCOMM_DEVICE: the one CUDA device that this rank uses. By default that of the first device tensor it
  /// passes; if it receives one first, the thread's current device, or else the local rank's.
  std::optional<int> device{};
  std::optional<DevicePath> device_path{};  ///< DICTCOMM_DEVICE_PATH: `auto`, `staged` or `direct`
  /// DICTCOMM_DEVICE_TIMEOUT: how long a direct transfer between live ranks may stall; 10 seconds
  Timeout device_timeout{};

  /// Gets each warning, in place of stderr. It is called inside a call, on the library's thread for an async one, and
  /// must neither throw nor make another, but for stats().
  std::function<void(std::string_view)> on_warning{};
  /// DICTCOMM_WARN_AFTER: when the lowest waiting rank says who is holding a call up; 60 seconds, and at most half
  /// of the call's timeout
  Timeout warn_after{};

  std::optional<LogLevel> log{};  ///< DICTCOMM_LOG: `off`, `warn`, `info` or `debug`; `warn`
  std::string trace{};            ///< DICTCOMM_TRACE: a file that gets all ranks' calls, as JSON for Perfetto

  /// Asked about 20 times a second while connect() or a call waits, on each thread that waits. On true, connect()
  /// throws `bootstrap`, and a call ends the communicator with `peer_aborted`. It must not throw, and may call only
  /// abort().
  std::function<bool()> interrupted{};

  /// DICTCOMM_POOL_BYTES: the most that freed buffers may hold, on the host and on each device. The pools belong to the
  /// process, so the last value given applies. By default 1 GiB, or a quarter of this rank's share of the memory if
  /// that is less; and 512 MiB on a device.
  std::optional<std::uint64_t> pool_bytes{};

  /// DICTCOMM_HEARTBEAT_TIMEOUT: a rank that is stopped or cut off for this long counts as failed, as one that is only
  /// busy never does. At least 100 ms; where ranks differ, the smallest applies. By default, silence is no failure.
  Timeout heartbeat_timeout{};
};

/// Gives back the freed buffers that this process keeps for later calls, on the host and on devices. Any thread may
/// call it at any time. It waits for no kernel, so results that one may still be using are left.
DICTCOMM_API void release_memory();

}  // namespace dictcomm
