// Environment variables, and values as people type them: in any letter case and with stray spaces.
#pragma once
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dictcomm::detail {

inline constexpr int kMostRanks = 1 << 20;

std::string_view trim(std::string_view text);

/// The trimmed value. Empty where the variable is unset or blank, which mean the same.
std::string variable(const char* name);

/// "128" or "1e6".
std::optional<std::uint64_t> parse_count(std::string_view text);
/// "4096", "64k" or "1.5 GiB". KB, MB, GB and TB are powers of 1000; the other units are powers of 1024.
std::optional<std::uint64_t> parse_bytes(std::string_view text);
/// "250ms", "30s", "5m" or "1.5 hours", to the nearest millisecond. A bare number is in seconds.
std::optional<std::chrono::milliseconds> parse_duration(std::string_view text);

}  // namespace dictcomm::detail
