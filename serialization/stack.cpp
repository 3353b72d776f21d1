#include "serialization/stack.hpp"

#include <pthread.h>

#include <algorithm>

#include <dictcomm/error.hpp>

namespace dictcomm::detail {
namespace {

constexpr std::uintptr_t kReserve = 128 << 10;
// Finding the main thread's stack means reading /proc, which ordinary values need not pay for.
constexpr std::uintptr_t kTakenOnTrust = 16 << 10;

struct Zone {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
};

Zone find_reserve() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return {};
  void* lowest = nullptr;
  std::size_t size = 0;
  pthread_attr_getstack(&attributes, &lowest, &size);
  pthread_attr_destroy(&attributes);
  const auto begin = reinterpret_cast<std::uintptr_t>(lowest);
  return {begin, begin + std::min(kReserve, size / 4)};
}

}  // namespace

bool look_at_stack(std::uintptr_t here) {
  if (stack_checked_above == UINTPTR_MAX) {
    stack_checked_above = here - kTakenOnTrust;
    return false;
  }
  thread_local const Zone reserve = find_reserve();
  stack_checked_above = reserve.end;
  return here >= reserve.begin && here <= reserve.end;
}

void throw_stack_is_low() {
  throw Error(Errc::limit_exceeded, "a value or an object is nested too deeply for this thread's stack");
}

}  // namespace dictcomm::detail
