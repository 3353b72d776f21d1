#pragma once
#include <algorithm>
#include <chrono>
#include <cstdint>

#include <dictcomm/config.hpp>

namespace dictcomm::detail {

/// Numbers that must be equal on all ranks: connect() takes the smallest of each.
struct SharedSettings {
  std::uint64_t max_depth = 128;
  std::uint64_t max_entries = 100'000'000;
  std::uint64_t max_bytes = 0;
  DevicePath device_path = DevicePath::automatic;
  std::uint64_t heartbeat_ms = UINT64_MAX;

  // Thresholds between algorithms, each from the DICTCOMM_* variable of its name. They never change a result, and
  // tests lower them to reach every algorithm.
  std::uint64_t direct_ranks = 8;           // 1 to 8: larger worlds use logarithmic rounds
  std::uint64_t mapped_ranks = 16;          // 0 to 64: more ranks on one host use UCX's messages
  std::uint64_t eager_bytes = 8 << 10;      // a payload this small goes with the header
  std::uint64_t chunk_bytes = 1 << 20;      // 64 to 512 MiB: the unit of a large transfer
  std::uint64_t key_table_slots = 1 << 16;  // 1 up: a larger key table starts afresh
  std::uint64_t direct_speed = 100;         // the percentage of staging's that a direct path needs

  Timeout heartbeat_timeout() const;
};

/// A Config with every gap filled from its variable or its default.
struct Settings {
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  std::chrono::milliseconds connect_timeout = timeout;
  std::chrono::milliseconds warn_after = std::chrono::seconds(60);
  std::chrono::milliseconds device_timeout = std::chrono::seconds(10);
  std::optional<int> device;
  LogLevel log = LogLevel::warn;
  std::string trace;
  std::optional<std::uint64_t> pool_bytes;
  int min_ranks = 1;  // DICTCOMM_MIN_RANKS: the fewest with which the job recovers
  // This rank's own, where `shared` has the smallest.
  std::uint64_t own_max_entries = 0;
  std::uint64_t own_max_bytes = 0;
  SharedSettings shared;
};

/// As good as for ever, yet short enough to add to a clock that counts nanoseconds.
inline constexpr std::chrono::milliseconds kLongestTimeout = std::chrono::years(100);

/// A call's own timeout may be any number at all, so none is added to the clock but here.
inline std::chrono::steady_clock::time_point deadline_in(std::chrono::milliseconds timeout) {
  return std::chrono::steady_clock::now() + std::min(timeout, kLongestTimeout);
}

/// Throws `invalid_argument`, naming the field or the variable, for a value that makes no sense.
Settings read_settings(const Config& config);
/// The timeout of an empty Config.
std::chrono::milliseconds default_timeout();

}  // namespace dictcomm::detail
