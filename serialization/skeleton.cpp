#include "serialization/skeleton.hpp"

#include <algorithm>

#include "serialization/dict_storage.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

using Kind = Value::Kind;

inline std::uintptr_t identity_of(const Value& value) {
  const auto address = [](const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); };
  // clang-format off
  switch (value.kind()) {
    case Kind::dict: return DictStorage::version(value.as<Dict>());
    case Kind::list: return address(value.as<List>().data());
    case Kind::tagged: return address(&ValueAccess::untagged(value));
    case Kind::tensor: return address(&TensorAccess::state(value.as<Tensor>()));
    default: return 0;
  }
  // clang-format on
}

}  // namespace

Skeleton::Shelf::~Shelf() {
  if (DictStorage* storage = storage_.load(std::memory_order_acquire)) DictStorage::free(storage);
}

bool Skeleton::Shelf::take(Dict& dict) {
  return (DictStorage::pointer_in(dict) = storage_.exchange(nullptr, std::memory_order_acq_rel)) != nullptr;
}

Skeleton& Skeleton::attach(Dict& dict, const std::shared_ptr<Shelf>& shelf) {
  Skeleton& skeleton = *(DictStorage::pointer_in(dict)->skeleton_ = new Skeleton());
  skeleton.shelf_ = shelf;
  skeleton.version_ = DictStorage::version(dict);
  return skeleton;
}

const Skeleton& Skeleton::of(const Dict& dict) { return *DictStorage::of(dict)->skeleton_; }

void Skeleton::add(const Value& value) {
  const Value* inner = &value;
  for (; inner->kind() == Kind::tagged; inner = &inner->untagged()) {
    if (tags_.empty() || tags_.back() != inner->tag()) tags_.emplace_back(inner->tag());
    parts_.push_back({inner, Kind::tagged, identity_of(*inner), tags_.size() - 1});
  }
  if (inner->kind() == Kind::real) return reals_.push_back(inner);
  parts_.push_back({inner, inner->kind(), identity_of(*inner),
                    inner->kind() == Kind::list ? inner->as<List>().size() : tensors_.size()});
  if (inner->kind() == Kind::tensor) tensors_.push_back(inner->as<Tensor>());
}

inline bool Skeleton::is_unchanged(const Part& part) const {
  const Value& value = *part.value;
  if (value.kind() != part.kind) return false;
  if (part.kind == Kind::tagged)
    return identity_of(value) == part.identity && ValueAccess::has_tag(value, tags_[part.extra]);
  if (part.kind == Kind::tensor)
    return identity_of(value) == part.identity && TensorAccess::owners(value.as<Tensor>()) == 2;
  return identity_of(value) == part.identity && (part.kind != Kind::list || value.as<List>().size() == part.extra);
}

DictStorage* Skeleton::shelve(DictStorage* storage) const noexcept {
  // Containers come first, so no pointer is followed into one that has changed.
  if (storage->version_.load(std::memory_order_relaxed) != version_ ||
      !std::ranges::all_of(parts_, [this](const Part& part) { return is_unchanged(part); }))
    return storage;
#pragma GCC unroll 8
  for (const Value* value : reals_) {
    if (value->kind() != Kind::real) return storage;
  }
#ifndef __SANITIZE_THREAD__                             // which knows no fences
  std::atomic_thread_fence(std::memory_order_acquire);  // the tensors' last other owners may have been other threads
#endif
  const std::shared_ptr<Shelf> shelf = shelf_.lock();
  return shelf ? shelf->storage_.exchange(storage, std::memory_order_acq_rel) : storage;
}

}  // namespace dictcomm::detail
