#pragma once
#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <span>
#include <utility>

#include <dictcomm/detail/byte_stream.hpp>

namespace dictcomm::detail {

/// Idle blocks of memory, by size. Past the cap, those idle longest are freed. Any thread may use it.
class BlockCache {
 public:
  using Block = std::span<std::byte>;

  BlockCache(std::size_t cap, std::function<void(Block)> free) : cap_(cap), free_(std::move(free)) {}

  /// Eight sizes to each doubling, so that a request can use a block that another has left.
  static std::size_t size_class(std::size_t size) {
    return round_up(std::max<std::size_t>(size, 1), std::max<std::size_t>(std::bit_floor(size) / 8, 512));
  }

  /// The most recent block of exactly this size, which may still be in a processor's cache; or null.
  std::byte* take(std::size_t size) {
    const std::lock_guard lock(mutex_);
    const auto after = by_size_.upper_bound(size);
    return after != by_size_.begin() && std::prev(after)->first == size ? remove(std::prev(after)).data() : nullptr;
  }

  void give(Block block) {
    const std::lock_guard lock(mutex_);
    if (block.size() > cap_) return free_(block);
    by_size_.emplace(block.size(), by_age_.insert(by_age_.end(), {block}));
    bytes_ += block.size();
    shrink(cap_);
  }

  /// Frees all but the most recent blocks, up to `kept` bytes.
  void clear(std::size_t kept = 0) {
    const std::lock_guard lock(mutex_);
    shrink(kept);
  }

  void set_cap(std::size_t cap) {
    const std::lock_guard lock(mutex_);
    shrink(cap_ = cap);
  }

  /// Calls `visit(block)` for those that have been given since the last time.
  template <class Visit>
  void visit_new(Visit visit) {
    const std::lock_guard lock(mutex_);
    for (auto idle = by_age_.rbegin(); idle != by_age_.rend() && std::exchange(idle->is_new, false); ++idle)
      visit(idle->block);
  }

  /// To be held across a fork.
  std::mutex& mutex() { return mutex_; }

 private:
  struct Idle {
    Block block;
    bool is_new = true;
  };
  using BySize = std::multimap<std::size_t, std::list<Idle>::iterator>;

  Block remove(BySize::iterator entry) {
    const Block block = entry->second->block;
    bytes_ -= block.size();
    by_age_.erase(entry->second);
    by_size_.erase(entry);
    return block;
  }

  void shrink(std::size_t bytes) {
    while (bytes_ > bytes) free_(remove(by_size_.lower_bound(by_age_.front().block.size())));
  }

  std::size_t cap_;
  const std::function<void(Block)> free_;
  std::mutex mutex_;
  std::list<Idle> by_age_;
  BySize by_size_;
  std::size_t bytes_ = 0;
};

}  // namespace dictcomm::detail
