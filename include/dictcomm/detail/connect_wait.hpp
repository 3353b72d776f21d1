// For a Config::all_gather_bytes that is compiled into the user's program, and keeps the promises of connect().
#pragma once
#include <chrono>
#include <functional>

#include <dictcomm/config.hpp>
#include <dictcomm/export.hpp>

namespace dictcomm::detail {

/// When a connect() that starts now gives up. Throws `invalid_argument` for a bad setting.
DICTCOMM_API std::chrono::steady_clock::time_point connect_deadline(const Config& config);

/// Asks `is_done` until it says so (true) or the deadline has passed (false). Throws `bootstrap` if the connect() that
/// runs on this thread is interrupted.
DICTCOMM_API bool wait_in_connect(const std::function<bool()>& is_done, std::chrono::steady_clock::time_point deadline);

}  // namespace dictcomm::detail
