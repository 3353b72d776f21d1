#pragma once
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <utility>

#include "transports/bootstrap/socket.hpp"

namespace dictcomm::detail {

/// Paces a rank's tries to reach rank 0, which may start last, and keeps the latest outcome at each address.
class Redial {
 public:
  /// An address that leads nowhere must leave time for the next one.
  static constexpr std::chrono::milliseconds kLongestDial{3000};

  void failed(const std::string& where, std::string why) { outcomes_[where] = std::move(why); }

  /// Sleeps, for longer each time, or until one of `calls` is ready. False once the deadline has passed.
  bool pause(std::chrono::steady_clock::time_point deadline, std::span<pollfd> calls = {}) {
    poll_until(calls, std::min(std::chrono::steady_clock::now() + pause_, deadline));
    pause_ = std::min(2 * pause_, kLongestPause);
    return std::chrono::steady_clock::now() < deadline;
  }

  /// "; tried ADDRESS (OUTCOME)" for each address.
  std::string tried() const {
    std::string text;
    for (const auto& [where, outcome] : outcomes_) text += fmt::format("; tried {} ({})", where, outcome);
    return text;
  }

 private:
  static constexpr std::chrono::milliseconds kLongestPause{100};

  std::chrono::milliseconds pause_{1};
  std::map<std::string, std::string> outcomes_;
};

}  // namespace dictcomm::detail
