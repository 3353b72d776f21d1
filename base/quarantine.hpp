#pragma once
#include <atomic>
#include <memory>
#include <utility>

namespace dictcomm::detail {

/// Keeps memory until the process ends. A transfer or a kernel cannot be called back, so what one could still reach
/// after its call has failed must never be used for anything else.
inline void keep_forever(std::shared_ptr<const void> owner) {
  struct Kept {
    std::shared_ptr<const void> owner;
    Kept* next;
  };
  static std::atomic<Kept*> first = nullptr;  // no lock, which a forked child might find held
  auto* kept = new Kept{std::move(owner), nullptr};
  kept->next = first.exchange(kept);
}

}  // namespace dictcomm::detail
