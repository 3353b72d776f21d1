#pragma once
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <dictcomm/detail/concepts.hpp>

namespace dictcomm {

/// A tensor's extents, outermost first. Takes any integer types, so `{v.size(), 4}` does not narrow.
class Shape {
 public:
  Shape() = default;
  template <detail::Integer... T>
  requires(sizeof...(T) > 0) Shape(T... extents)
      : Shape(std::span<const std::int64_t>(std::array{detail::checked_int64(extents)...})) {}
  Shape(const std::vector<std::int64_t>& extents) : Shape(std::span(extents)) {}
  Shape(std::span<const std::int64_t> extents) : size_(extents.size()) {
    if (size_ > kInline) [[unlikely]] {
      heap_ = std::make_unique<std::int64_t[]>(size_);
      std::copy(extents.begin(), extents.end(), heap_.get());
    } else {
      for (std::size_t i = 0; i < kInline && i < size_; ++i) inline_[i] = extents[i];
    }
  }
  Shape(const Shape& other) : Shape(std::span(other.begin(), other.size_)) {}
  Shape(Shape&& other) noexcept { swap(other); }
  Shape& operator=(Shape other) noexcept {
    swap(other);
    return *this;
  }
  ~Shape() = default;

  std::size_t size() const { return size_; }
  std::int64_t operator[](std::size_t dimension) const { return begin()[dimension]; }
  const std::int64_t* begin() const { return heap_ ? heap_.get() : inline_; }
  const std::int64_t* end() const { return begin() + size_; }
  [[gnu::always_inline]] friend bool operator==(const Shape& a, const Shape& b) {
    if (a.size_ != b.size_) return false;
    if (a.size_ > kInline) return std::equal(a.begin(), a.end(), b.begin());
    return ((a.inline_[0] ^ b.inline_[0]) | (a.inline_[1] ^ b.inline_[1]) | (a.inline_[2] ^ b.inline_[2]) |
            (a.inline_[3] ^ b.inline_[3])) == 0;
  }

  static constexpr std::size_t kInline = 4;  ///< up to this many dimensions take no allocation

 private:
  void swap(Shape& other) noexcept {
    std::swap(size_, other.size_);
    std::swap(inline_, other.inline_);
    std::swap(heap_, other.heap_);
  }

  std::size_t size_ = 0;
  std::int64_t inline_[kInline]{};  // zeros after the extents
  std::unique_ptr<std::int64_t[]> heap_;
};

/// Steps between neighbours along each dimension, in elements. They may be zero or negative.
using Strides = Shape;

}  // namespace dictcomm
