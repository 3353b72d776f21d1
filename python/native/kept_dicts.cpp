#include "python/native/kept_dicts.hpp"

#include <algorithm>
#include <array>

#include "base/hash.hpp"

namespace dictcomm::python {
namespace {

constexpr std::size_t kMostKeptBytes = std::size_t{2} << 20;

struct Kept {
  std::uint64_t layout = 0;
  Dict dict;  // empty while a call has it
};

std::array<Kept, 8> kept;  // the most recently used first
detail::ByteWriter kept_buffer;

auto find_kept(std::uint64_t layout) { return std::ranges::find(kept, layout, &Kept::layout); }

}  // namespace

std::uint64_t layout_of(nb::handle object) {
  std::uint64_t layout = 0;
  PyObject* key = nullptr;
  for (Py_ssize_t position = 0; PyDict_Check(object.ptr()) && PyDict_Next(object.ptr(), &position, &key, nullptr);) {
    const bool is_plain = PyUnicode_CheckExact(key) || PyLong_CheckExact(key);  // others might run the user's code
    layout = detail::mix_hash(layout, is_plain ? static_cast<std::uint64_t>(PyObject_Hash(key)) : 0);
  }
  return layout;
}

Dict take_dict(std::uint64_t layout) {
  const auto found = find_kept(layout);
  return found != kept.end() ? std::move(found->dict) : Dict();
}

void keep_dict(std::uint64_t layout, Dict dict, std::size_t bytes) noexcept {
  if (bytes > kMostKeptBytes) return;
  const auto place = std::min(find_kept(layout), kept.end() - 1);
  *place = {layout, std::move(dict)};
  std::rotate(kept.begin(), place, place + 1);
}

detail::ByteWriter take_buffer() { return std::exchange(kept_buffer, {}); }

void keep_buffer(detail::ByteWriter buffer) noexcept {
  kept_buffer = std::move(buffer);
  kept_buffer.clear();
}

void drop_kept_memory() {
  kept = {};
  kept_buffer = {};
}

}  // namespace dictcomm::python
