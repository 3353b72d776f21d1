#include "python/native/skeletons.hpp"

#include <algorithm>
#include <array>

#include "base/hash.hpp"

namespace dictcomm::python {
namespace {

constexpr std::size_t kLargestSkeletonBytes = std::size_t{2} << 20;

struct Skeleton {
  std::uint64_t layout = 0;
  Dict dict;  // empty while a call has it
};

std::array<Skeleton, 8> skeletons;  // the most recently used first

auto find_skeleton(std::uint64_t layout) { return std::ranges::find(skeletons, layout, &Skeleton::layout); }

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

Dict take_skeleton(std::uint64_t layout) {
  const auto found = find_skeleton(layout);
  return found != skeletons.end() ? std::move(found->dict) : Dict();
}

void keep_skeleton(std::uint64_t layout, Dict dict, std::size_t bytes) noexcept {
  if (bytes > kLargestSkeletonBytes) return;
  const auto place = std::min(find_skeleton(layout), skeletons.end() - 1);
  *place = {layout, std::move(dict)};
  std::rotate(skeletons.begin(), place, place + 1);
}

void drop_skeletons() { skeletons = {}; }

}  // namespace dictcomm::python
