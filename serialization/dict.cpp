#include <algorithm>
#include <bit>
#include <memory>

#include <dictcomm/value.hpp>

#include "serialization/describe.hpp"
#include "serialization/dict_storage.hpp"
#include "serialization/skeleton.hpp"

namespace dictcomm {
namespace detail {
namespace {
constexpr std::size_t kScannedEntries = 8;  // up to here a scan beats an index
constexpr std::size_t kArenaBlockBytes = std::size_t{64} << 10;
}  // namespace

/// Open addressing with linear probing, at most half full.
class DictStorage::Index {
 public:
  /// The slots follow the object, in one allocation.
  static std::unique_ptr<Index> build(const DictStorage& storage) {
    const std::size_t size = std::bit_ceil(std::max<std::size_t>(3 * storage.size_, 128));
    std::unique_ptr<Index> index(::new (operator new(sizeof(Index) + size * sizeof(void*))) Index(size));
    for (DictNode* node = storage.first_; node != nullptr; node = node->next) {
      DictNode*& slot = index->slot(node->entry.key);
      if (slot == nullptr) slot = node;
    }
    return index;
  }
  static void* operator new(std::size_t size) { return ::operator new(size); }
  static void operator delete(void* index) { ::operator delete(index); }

  bool has_room(std::size_t size) const { return 2 * size <= slots_.size(); }

  /// The key's slot, or the empty one where it belongs.
  DictNode*& slot(const Key& key) {
    std::size_t at = wrap(key.hash());
    while (slots_[at] != nullptr && slots_[at]->entry.key != key) at = wrap(at + 1);
    return slots_[at];
  }

  void erase(const Key& key) {
    DictNode*& gap = slot(key);
    gap = nullptr;
    // Those behind the gap may have probed across it, so they are placed again.
    for (auto at = wrap(static_cast<std::size_t>(&gap - slots_.data()) + 1); slots_[at] != nullptr; at = wrap(at + 1)) {
      DictNode* node = std::exchange(slots_[at], nullptr);
      slot(node->entry.key) = node;
    }
  }

 private:
  explicit Index(std::size_t size) : slots_(reinterpret_cast<DictNode**>(this + 1), size) {
    std::ranges::fill(slots_, nullptr);
  }
  std::size_t wrap(std::size_t position) const { return position & (slots_.size() - 1); }

  std::span<DictNode*> slots_;
};

DictStorage& DictStorage::create(Dict& dict, std::size_t capacity, Arena* arena) {
  const std::size_t size = sizeof(DictStorage) + capacity * sizeof(DictNode);
  const bool is_in_arena = arena != nullptr && size <= kArenaBlockBytes / 16;
  if (is_in_arena && arena->rest.size() < size) {
    arena->block = allocate_buffer(kArenaBlockBytes);
    arena->rest = {arena->block.get(), kArenaBlockBytes};
  }
  auto* storage = static_cast<DictStorage*>(
      is_in_arena ? std::exchange(arena->rest, arena->rest.subspan(size)).data() : operator new(size));
  dict.storage_ = new (storage) DictStorage(reinterpret_cast<DictNode*>(storage + 1), capacity);
  if (is_in_arena) storage->arena_block_ = arena->block;
  return *storage;
}

void DictStorage::destroy(DictStorage* storage) noexcept {
  if (storage->skeleton_ != nullptr) storage = storage->skeleton_->shelve(storage);
  if (storage != nullptr) free(storage);
}

std::uint64_t DictStorage::renew_version() {
  static std::atomic<std::uint64_t> last = kVersionOfEmpty;
  const std::uint64_t fresh = last.fetch_add(1, std::memory_order_relaxed) + 1;
  version_.store(fresh, std::memory_order_relaxed);
  return fresh;
}

void DictStorage::free(DictStorage* storage) noexcept {
  for (DictNode* node = storage->first_; node != nullptr; node = node->next) std::destroy_at(&node->entry);
  while (storage->chunks_ != nullptr) operator delete(std::exchange(storage->chunks_, storage->chunks_->next));
  delete storage->index_.load(std::memory_order_relaxed);
  delete storage->skeleton_;
  const Buffer arena_block = std::move(storage->arena_block_);
  if (!arena_block) operator delete(storage);
}

void DictStorage::add_chunk() {
  const std::size_t capacity = std::max(size_, 3 * kScannedEntries);
  chunks_ = new (operator new(sizeof(Link) + capacity * sizeof(DictNode))) Link{chunks_};
  unused_ = reinterpret_cast<DictNode*>(chunks_ + 1);
  unused_end_ = unused_ + capacity;
}

DictNode* DictStorage::find(const Key& key) const {
  if (size_ <= kScannedEntries) {
    DictNode* node = first_;
    while (node != nullptr && (node->entry.key.hash() != key.hash() || node->entry.key != key)) node = node->next;
    return node;
  }
  Index* index = index_.load(std::memory_order_acquire);
  if (index == nullptr) {
    auto built = Index::build(*this);
    if (index_.compare_exchange_strong(index, built.get(), std::memory_order_acq_rel)) index = built.release();
  }
  return index->slot(key);
}

inline Value& DictStorage::add(const Key& key) {
  forget_version();
  if (erased_ == nullptr) return append(key);
  return link(new (std::exchange(erased_, erased_->next)) DictNode{{key, Value()}, nullptr, last_});
}

inline Value& DictStorage::insert(const Key& key) {
  Index* index = index_.load(std::memory_order_relaxed);
  if (index == nullptr || !index->has_room(size_ + 1)) {
    if (DictNode* node = find(key)) return node->entry.value;
    index = index_.load(std::memory_order_relaxed);
    if (index == nullptr || !index->has_room(size_ + 1)) {
      index_.store(nullptr, std::memory_order_relaxed);
      delete index;
      return add(key);
    }
  }
  DictNode*& slot = index->slot(key);
  if (slot == nullptr) {
    add(key);
    slot = last_;
  }
  return slot->entry.value;
}

bool DictStorage::erase(const Key& key) {
  DictNode* node = find(key);
  if (node == nullptr) return false;
  forget_version();
  if (Index* index = index_.load(std::memory_order_relaxed)) index->erase(key);
  (node->previous == nullptr ? first_ : node->previous->next) = node->next;
  (node->next == nullptr ? last_ : node->next->previous) = node->previous;
  --size_;
  std::destroy_at(node);
  erased_ = new (node) Link{erased_};
  return true;
}

}  // namespace detail

using detail::DictStorage;

Dict::Dict(std::initializer_list<Entry> entries) : Dict() {
  if (entries.size() == 0) return;
  DictStorage& storage = DictStorage::create(*this, entries.size());
  for (const Entry& entry : entries) {
    const std::size_t before = storage.size();
    storage.insert(entry.key) = entry.value;
    if (storage.size() == before) {
      throw Error(Errc::invalid_argument, "the key " + detail::describe(entry.key) + " is given twice");
    }
  }
}

Dict::Dict(const Dict& other) : Dict() {
  if (other.empty()) return;
  DictStorage::Filler filler(*this, other.size());
  for (const Entry& entry : other) filler.append([&entry] { return entry.key; }, entry.value);
}

void Dict::destroy() noexcept { DictStorage::destroy(storage_); }

Value& Dict::operator[](const Key& key) {
  return (storage_ != nullptr ? *storage_ : DictStorage::create(*this, detail::kScannedEntries)).insert(key);
}

const Value* Dict::find(const Key& key) const {
  const detail::DictNode* node = storage_ != nullptr ? storage_->find(key) : nullptr;
  return node != nullptr ? &node->entry.value : nullptr;
}

Value* Dict::find(const Key& key) { return const_cast<Value*>(std::as_const(*this).find(key)); }

const Value& Dict::at(const Key& key) const {
  const Value* value = find(key);
  if (value == nullptr) throw Error(Errc::missing_key, "the dict has no key " + detail::describe(key));
  return *value;
}

Value& Dict::at(const Key& key) { return const_cast<Value&>(std::as_const(*this).at(key)); }

bool Dict::erase(const Key& key) { return storage_ != nullptr && storage_->erase(key); }

std::size_t Dict::size() const { return storage_ != nullptr ? storage_->size() : 0; }

detail::DictNode* Dict::first() const { return storage_ != nullptr ? storage_->first() : nullptr; }

bool operator==(const Dict& a, const Dict& b) {
  return a.size() == b.size() && std::all_of(a.begin(), a.end(), [&b](const Dict::Entry& entry) {
           const Value* other = b.find(entry.key);
           return other != nullptr && *other == entry.value;
         });
}

}  // namespace dictcomm
