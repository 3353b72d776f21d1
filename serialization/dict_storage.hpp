#pragma once
#include <atomic>
#include <cstddef>
#include <utility>

#include <dictcomm/value.hpp>

#include "base/buffer_pool.hpp"

namespace dictcomm::detail {

class Skeleton;

/// A dict's entries: nodes in chunks that never move, linked in insertion order. The first chunk follows this object
/// in one allocation. The hash index is built at the first look-up that needs it, so a result that is only iterated
/// never pays for one.
class DictStorage {
 public:
  /// Pooled memory for many small dicts that are made together, and likely to die together. Left to malloc, their pages
  /// would go back to the system each time.
  struct Arena {
    Buffer block;
    std::span<std::byte> rest;
  };

  /// Makes room for `capacity` entries in a dict that has never had any.
  static DictStorage& create(Dict& dict, std::size_t capacity, Arena* arena = nullptr);
  static void destroy(DictStorage* storage) noexcept;

  /// Adds an entry whose key the caller knows to be new, to storage that has seen no look-up.
  template <class... Arguments>
  Value& append(const Key& key, Arguments&&... value) {
    if (unused_ == unused_end_) add_chunk();
    DictNode* const node = unused_;
    construct(
        node, [&key] { return key; }, last_, std::forward<Arguments>(value)...);
    node->next = nullptr;
    ++unused_;
    return link(node);
  }
  /// Does what create() and append() do, for a known number of entries at most, with its state in registers.
  class Filler {
   public:
    Filler(Dict& dict, std::size_t capacity, Arena* arena = nullptr)
        : storage_(create(dict, capacity, arena)), next_(storage_.unused_) {}
    Filler(const Filler&) = delete;
    Filler& operator=(const Filler&) = delete;
    ~Filler() {
      DictNode* const first = std::exchange(storage_.unused_, next_);
      if (next_ == first) return;
      storage_.size_ = static_cast<std::size_t>(next_ - first);
      storage_.first_ = first;
      (storage_.last_ = next_ - 1)->next = nullptr;
    }

    /// `make_key()` returns the key, which is then built in its place.
    template <class MakeKey, class... Arguments>
    Value& append(MakeKey make_key, Arguments&&... value) {
      DictNode* const node = next_;
      construct(node, make_key, last_, std::forward<Arguments>(value)...);
      node->next = next_ = node + 1;
      last_ = node;
      return node->entry.value;
    }

   private:
    DictStorage& storage_;
    DictNode* next_;
    DictNode* last_ = nullptr;
  };

  /// Null if the dict has never had an entry.
  static const DictStorage* of(const Dict& dict) { return dict.storage_; }
  /// The version of a dict's layout: while it stays, the dict has the same keys, in the same order and places. No two
  /// dicts with entries have the same, and it is never 0.
  static std::uint64_t version(const Dict& dict) {
    const std::uint64_t known = known_version(dict);
    return known != 0 ? known : dict.storage_->renew_version();
  }
  /// The same; 0 if nobody has asked since the keys last changed.
  static std::uint64_t known_version(const Dict& dict) {
    return dict.storage_ != nullptr ? dict.storage_->version_.load(std::memory_order_relaxed) : kVersionOfEmpty;
  }

  DictNode* find(const Key& key) const;
  bool erase(const Key& key);
  std::size_t size() const { return size_; }
  DictNode* first() const { return first_; }

 private:
  friend class dictcomm::Dict;
  friend class Skeleton;
  class Index;
  static constexpr std::uint64_t kVersionOfEmpty = 1;
  struct Link {
    Link* next;
  };

  DictStorage(DictNode* nodes, std::size_t capacity) : unused_(nodes), unused_end_(nodes + capacity) {}
  /// Member by member, since a braced node would be cleared first.
  template <class MakeKey, class... Arguments>
  static void construct(DictNode* node, MakeKey make_key, DictNode* previous, Arguments&&... value) {
    const Key* key = new (const_cast<Key*>(&node->entry.key)) Key(make_key());
    try {
      new (&node->entry.value) Value(std::forward<Arguments>(value)...);
    } catch (...) {
      std::destroy_at(key);
      throw;
    }
    node->previous = previous;
  }
  void add_chunk();
  Value& insert(const Key& key);
  Value& add(const Key& key);
  static void free(DictStorage* storage) noexcept;
  static DictStorage*& pointer_in(Dict& dict) { return dict.storage_; }
  std::uint64_t renew_version();
  void forget_version() { version_.store(0, std::memory_order_relaxed); }
  Value& link(DictNode* node) {
    (last_ == nullptr ? first_ : last_->next) = node;
    last_ = node;
    ++size_;
    return node->entry.value;
  }

  Buffer arena_block_;  // in which this object lies, if it does
  DictNode* first_ = nullptr;
  DictNode* last_ = nullptr;
  std::size_t size_ = 0;
  DictNode* unused_;
  DictNode* unused_end_;
  Link* chunks_ = nullptr;                       // all but the first
  Link* erased_ = nullptr;                       // nodes to use again
  mutable std::atomic<Index*> index_ = nullptr;  // atomic, as threads may share a const dict
  std::atomic<std::uint64_t> version_ = 0;
  Skeleton* skeleton_ = nullptr;  // owned
};

}  // namespace dictcomm::detail
