#include "base/settings.hpp"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <climits>
#include <utility>

#include <dictcomm/error.hpp>

#include "base/limits.hpp"
#include "base/variables.hpp"

namespace dictcomm::detail {
namespace {

using std::chrono::milliseconds;

// A healthy thread may well wait for this long to be given a core.
constexpr milliseconds kLeastHeartbeat{100};

struct Quantity {
  std::optional<std::uint64_t> (*parse)(std::string_view);
  const char* description;
};
constexpr Quantity kCount{parse_count, "a whole number"};
constexpr Quantity kBytes{parse_bytes, "a size such as 4096, 64KiB or 1GiB"};

std::optional<std::uint64_t> read_number(const char* name, Quantity quantity, std::uint64_t least,
                                         std::uint64_t most = UINT64_MAX) {
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  const auto value = quantity.parse(text);
  if (value && *value >= least && *value <= most) return value;
  const std::string range = most == UINT64_MAX ? fmt::format("{} up", least) : fmt::format("{} to {}", least, most);
  throw Error(Errc::invalid_argument,
              fmt::format("{} is \"{}\", but must be {}, from {}", name, text, quantity.description, range));
}

std::optional<std::uint64_t> read_limit(std::optional<std::uint64_t> given, const char* field, const char* name,
                                        Quantity quantity) {
  if (!given) return read_number(name, quantity, 1);
  if (*given == 0) throw Error(Errc::invalid_argument, fmt::format("Config::{} is 0, but must be at least 1", field));
  return given;
}

Timeout read_timeout(Timeout given, const char* field, const char* name, milliseconds least = milliseconds(1)) {
  if (given) {
    if (*given >= least) return std::min(*given, kLongestTimeout);
    throw Error(Errc::invalid_argument,
                fmt::format("Config::{} is {} ms, but must be at least {} ms", field, given->count(), least.count()));
  }
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  const Timeout value = parse_duration(text);
  if (value && *value >= least) return std::min(*value, kLongestTimeout);
  throw Error(Errc::invalid_argument,
              fmt::format("{} is \"{}\", but must be a time such as 500ms, 30s or 5m, from {}ms up", name, text,
                          least.count()));
}

std::optional<int> read_device(std::optional<int> given) {
  if (given && *given < 0)
    throw Error(Errc::invalid_argument, fmt::format("Config::device is {}, but must be 0 or more", *given));
  if (given) return given;
  const auto index = read_number("DICTCOMM_DEVICE", kCount, 0, INT_MAX);
  return index ? std::optional(static_cast<int>(*index)) : std::nullopt;
}

DevicePath read_device_path() {
  const std::string text = variable("DICTCOMM_DEVICE_PATH");
  const auto is = [&text](const char* word) { return strcasecmp(text.c_str(), word) == 0; };
  if (text.empty() || is("auto") || is("automatic")) return DevicePath::automatic;
  if (is("staged")) return DevicePath::staged;
  if (is("direct")) return DevicePath::direct;
  throw Error(Errc::invalid_argument,
              fmt::format("DICTCOMM_DEVICE_PATH is \"{}\", but must be auto, staged or direct", text));
}

LogLevel read_log_level() {
  const std::string text = variable("DICTCOMM_LOG");
  const auto is = [&text](const char* word) { return strcasecmp(text.c_str(), word) == 0; };
  if (text.empty() || is("warn") || is("warning")) return LogLevel::warn;
  if (is("off") || is("none") || is("error")) return LogLevel::off;  // errors are thrown, not logged
  if (is("info")) return LogLevel::info;
  if (is("debug")) return LogLevel::debug;
  throw Error(Errc::invalid_argument,
              fmt::format("DICTCOMM_LOG is \"{}\", but must be off, warn, info or debug", text));
}

}  // namespace

Timeout SharedSettings::heartbeat_timeout() const {
  return std::cmp_less(heartbeat_ms, kLongestTimeout.count()) ? Timeout(heartbeat_ms) : std::nullopt;
}

Settings read_settings(const Config& config) {
  Settings settings;
  settings.timeout = read_timeout(config.timeout, "timeout", "DICTCOMM_TIMEOUT").value_or(settings.timeout);
  settings.connect_timeout =
      read_timeout(config.connect_timeout, "connect_timeout", "DICTCOMM_CONNECT_TIMEOUT").value_or(settings.timeout);

  settings.device_timeout = read_timeout(config.device_timeout, "device_timeout", "DICTCOMM_DEVICE_TIMEOUT")
                                .value_or(settings.device_timeout);
  settings.warn_after =
      read_timeout(config.warn_after, "warn_after", "DICTCOMM_WARN_AFTER").value_or(settings.warn_after);
  settings.device = read_device(config.device);
  settings.log = config.log ? *config.log : read_log_level();
  settings.trace = config.trace.empty() ? variable("DICTCOMM_TRACE") : config.trace;
  settings.pool_bytes = config.pool_bytes ? config.pool_bytes : read_number("DICTCOMM_POOL_BYTES", kBytes, 0);
  settings.min_ranks = static_cast<int>(read_number("DICTCOMM_MIN_RANKS", kCount, 1, INT_MAX).value_or(1));

  SharedSettings& shared = settings.shared;
  if (const Timeout heartbeat =
          read_timeout(config.heartbeat_timeout, "heartbeat_timeout", "DICTCOMM_HEARTBEAT_TIMEOUT", kLeastHeartbeat))
    shared.heartbeat_ms = heartbeat->count();
  shared.device_path = config.device_path ? *config.device_path : read_device_path();
  shared.max_depth = read_limit(config.max_depth, "max_depth", "DICTCOMM_MAX_DEPTH", kCount).value_or(shared.max_depth);
  shared.max_entries =
      read_limit(config.max_entries, "max_entries", "DICTCOMM_MAX_ENTRIES", kCount).value_or(shared.max_entries);
  const auto max_bytes = read_limit(config.max_bytes, "max_bytes", "DICTCOMM_MAX_BYTES", kBytes);
  shared.max_bytes = max_bytes ? *max_bytes : memory_limit();
  settings.own_max_entries = shared.max_entries;
  settings.own_max_bytes = shared.max_bytes;

  shared.direct_ranks = read_number("DICTCOMM_DIRECT_RANKS", kCount, 1, 8).value_or(shared.direct_ranks);
  shared.mapped_ranks = read_number("DICTCOMM_MAPPED_RANKS", kCount, 0, 64).value_or(shared.mapped_ranks);
  const auto either = [](const char* name, const char* alias) { return variable(name).empty() ? alias : name; };
  shared.eager_bytes =
      read_number(either("DICTCOMM_EAGER_BYTES", "DICTCOMM_RIDE_BYTES"), kBytes, 0).value_or(shared.eager_bytes);
  shared.chunk_bytes = read_number(either("DICTCOMM_CHUNK_BYTES", "DICTCOMM_PIECE_BYTES"), kBytes, 64, 512 << 20)
                           .value_or(shared.chunk_bytes);
  shared.key_table_slots = read_number("DICTCOMM_KEY_TABLE_SLOTS", kCount, 1).value_or(shared.key_table_slots);
  shared.direct_speed = read_number("DICTCOMM_DIRECT_SPEED", kCount, 0).value_or(shared.direct_speed);
  return settings;
}

std::chrono::milliseconds default_timeout() {
  return read_timeout({}, "timeout", "DICTCOMM_TIMEOUT").value_or(Settings().timeout);
}

}  // namespace dictcomm::detail
