#pragma once
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <span>

#include <dictcomm/device.hpp>
#include <dictcomm/export.hpp>
#include <dictcomm/value.hpp>

namespace dictcomm {

/// `unique_by` and `interleave` undo a sampler's padding, and need each part's columns to be equally long.
struct ConcatOptions {
  /// A column of ids: keeps all of an id's rows from the first part that has it, and orders rows by id.
  std::optional<Key> unique_by{};
  bool interleave = false;             ///< takes rows from the parts in turn
  std::optional<std::size_t> limit{};  ///< keeps only this many rows
  Stream stream{};
  DeviceAllocator allocator{};
};

/// Joins the parts key by key: tensors along dimension 0, single numbers as one row each, lists end to end, nested
/// dicts likewise, and anything else into a list. Absent, null and zero-row values add nothing. Not a collective.
DICTCOMM_API Dict concat(std::span<const Dict> parts, const ConcatOptions& options = {});
inline Dict concat(std::initializer_list<Dict> parts, const ConcatOptions& options = {}) {
  return concat(std::span(parts.begin(), parts.size()), options);
}

/// The union of the parts' top-level keys, where the first part that has a key wins. Not a collective.
DICTCOMM_API Dict merge(std::span<const Dict> parts);
inline Dict merge(std::initializer_list<Dict> parts) { return merge(std::span(parts.begin(), parts.size())); }

}  // namespace dictcomm
