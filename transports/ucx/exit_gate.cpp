#include "transports/ucx/exit_gate.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

#include <dictcomm/error.hpp>

namespace dictcomm::detail {
namespace {

constexpr std::chrono::seconds kLongestStay(3);  // closing a worker may take 2

std::atomic<bool> is_closed = false;
std::atomic<int> passes = 0;
thread_local int own_passes = 0;  // a signal's handler may exit from within UCX

[[gnu::constructor]] void forget_other_threads_at_forks() {
  pthread_atfork(nullptr, nullptr, [] { passes = own_passes; });
}

/// Runs after the destructors of static communicators, which still close as usual, and before those of UCX.
[[gnu::destructor(101)]] void close_gate() {
  is_closed = true;
  const auto deadline = std::chrono::steady_clock::now() + kLongestStay;
  while (passes > own_passes && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

bool enter() {
  ++own_passes;
  ++passes;
  return !is_closed;
}

}  // namespace

UcxPass::UcxPass() : is_valid_(enter()) {}

UcxPass::~UcxPass() {
  --passes;
  --own_passes;
}

void UcxPass::require() const {
  if (!is_valid_) throw Error(Errc::bootstrap, "the process is exiting");
}

}  // namespace dictcomm::detail
