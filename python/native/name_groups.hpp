#pragma once
#include <algorithm>
#include <memory_resource>
#include <span>
#include <unordered_map>
#include <vector>

#include <dictcomm/detail/byte_stream.hpp>

#include "base/hash.hpp"
#include "python/native/objects.hpp"

namespace dictcomm::python {

/// The table of a stream's names. The keys of a dict, or a tag, are spelt out once however often they occur.
class NameGroups {
 public:
  explicit NameGroups(std::pmr::memory_resource& arena) : groups_(&arena), names_(&arena), literals_(&arena) {}

  /// The number of a group of plain strs.
  std::uint64_t group_of(std::span<PyObject* const> names) {
    if (last_ != nullptr && std::ranges::equal(names, names_of(*last_), {}, {}, &nb::object::ptr)) return last_->number;
    std::uint64_t hash = 0;
    for (PyObject* name : names) hash = detail::mix_hash(hash, static_cast<std::uint64_t>(PyObject_Hash(name)));
    const auto [entry, is_new] = groups_.try_emplace(hash);
    Group& group = entry->second;
    last_ = &group;
    const auto is_equal = [](PyObject* name, const nb::object& other) {
      return name == other.ptr() || PyUnicode_Compare(name, other.ptr()) == 0;
    };
    if (!is_new && std::ranges::equal(names, names_of(group), is_equal)) return group.number;
    group = {count_++, names_.size(), names.size()};
    table_.put_count(names.size());
    for (PyObject* name : names) {
      nb::object spare;
      table_.put_text(view_of(names_.emplace_back(nb::borrow(name)), spare));
    }
    return group.number;
  }

  /// The same for one name that is a literal.
  std::uint64_t group_of(std::string_view literal) {
    for (const auto& [text, number] : literals_) {
      if (text == literal.data()) return number;
    }
    table_.put_count(1);
    table_.put_text(literal);
    return literals_.emplace_back(literal.data(), count_++).second;
  }

  detail::ByteView table() const { return table_.view(); }

 private:
  struct Group {
    std::uint64_t number = 0;
    std::size_t first = 0;  // in names_
    std::size_t size = 0;
  };

  std::span<const nb::object> names_of(const Group& group) const {
    return std::span(names_).subspan(group.first, group.size);
  }

  std::pmr::unordered_map<std::uint64_t, Group> groups_;  // by the hash of their names
  const Group* last_ = nullptr;
  std::pmr::vector<nb::object> names_;
  std::pmr::vector<std::pair<const char*, std::uint64_t>> literals_;
  detail::ByteWriter table_;
  std::uint64_t count_ = 0;
};

}  // namespace dictcomm::python
