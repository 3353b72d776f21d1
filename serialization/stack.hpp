#pragma once
// A Value or an object may be nested to any depth, so whatever walks one with no max_depth asks here as it descends.
#include <cstdint>

namespace dictcomm::detail {

/// Above this address the thread's stack is known to have room.
inline constinit thread_local std::uintptr_t stack_checked_above = UINTPTR_MAX;
bool look_at_stack(std::uintptr_t here);
[[noreturn]] void throw_stack_is_low();

/// Whether little more is left than it takes to throw. Always false on a stack that is not the thread's own.
inline bool is_stack_low() {
  const auto here = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
  return here <= stack_checked_above && look_at_stack(here);
}

/// Throws `limit_exceeded` if it is.
inline void check_stack() {
  if (is_stack_low()) throw_stack_is_low();
}

}  // namespace dictcomm::detail
