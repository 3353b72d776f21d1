#pragma once
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <dictcomm/device.hpp>
#include <dictcomm/dtype.hpp>
#include <dictcomm/export.hpp>
#include <dictcomm/shape.hpp>

namespace dictcomm {
namespace detail {

struct TensorAccess;

/// What the copies of one Tensor share. It never changes once a Tensor points to it, and is part of whatever owns the
/// elements and the strides.
struct TensorState {
  TensorState(void* elements, std::size_t count, DType type, std::span<const std::int64_t> extents)
      : data(elements), numel(count), dtype(type), shape(extents) {}

  void* data;
  std::size_t numel;
  DType dtype;
  bool writable = true;
  Device device;
  std::span<const std::int64_t> strides;  // none for a contiguous tensor
  Shape shape;
};

}  // namespace detail

/// An n-dimensional array. Copies share storage. Whatever does not fit throws `invalid_argument`.
class DICTCOMM_API Tensor {
 public:
  /// f32[0] on the host, so that a Tensor can be a member of a Cereal type.
  Tensor();

  /// A host tensor that takes over `data`; one-dimensional unless a shape is given.
  template <class T>
  static Tensor from(std::vector<T> data) {
    const std::size_t size = data.size();
    return from(std::move(data), Shape(size));
  }
  template <class T>
  static Tensor from(std::vector<T> data, const Shape& shape) {
    using Stored = std::vector<std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>>;
    std::shared_ptr<Stored> owner;
    if constexpr (std::is_same_v<T, bool>) {
      owner = std::make_shared<Stored>(data.begin(), data.end());
    } else {
      owner = std::make_shared<Stored>(std::move(data));
    }
    check_count(owner->size(), shape);
    return view(static_cast<void*>(owner->data()), detail::dtype_of<T>(), shape, {}, {}, owner);
  }
  template <class T>
  static Tensor from(std::initializer_list<T> data) {
    return from(std::vector<T>(data));
  }
  template <class T>
  static Tensor from(std::initializer_list<T> data, const Shape& shape) {
    return from(std::vector<T>(data), shape);
  }

  /// A contiguous tensor whose elements are not yet set.
  static Tensor empty(DType dtype, const Shape& shape, Device device = {});

  /// A tensor over the caller's memory, which must outlive every copy; `owner` lives that long.
  /// No strides mean row-major order. all_reduce_in_place refuses a view of const memory.
  static Tensor view(void* data, DType dtype, const Shape& shape, Strides strides = {}, Device device = {},
                     std::shared_ptr<const void> owner = {});
  static Tensor view(const void* data, DType dtype, const Shape& shape, Strides strides = {}, Device device = {},
                     std::shared_ptr<const void> owner = {});

  DType dtype() const { return state_->dtype; }
  const Shape& shape() const { return state_->shape; }
  Strides strides() const;
  Device device() const { return state_->device; }
  std::size_t numel() const { return state_->numel; }
  std::size_t byte_size() const { return numel() * item_size(dtype()); }
  bool is_contiguous() const { return state_->strides.size() == 0; }
  void* raw_data() const { return state_->data; }
  /// False for a view of const memory.
  bool is_writable() const { return state_->writable; }

  /// The elements of a contiguous host tensor whose dtype is T's.
  template <class T>
  std::span<T> data() const {
    check_span(detail::dtype_of<std::remove_const_t<T>>());
    return {static_cast<T*>(raw_data()), numel()};
  }

  /// A copy of the elements in row-major order. T is the dtype's own type; float also reads f16, bf16 and f8.
  /// Like every read that takes no stream, it waits for all streams of a tensor's device.
  template <class T>
  std::vector<T> to_vector() const {
    const Tensor source = readable_as(detail::dtype_of<T>());
    const auto* first =
        static_cast<const std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>*>(source.raw_data());
    return std::vector<T>(first, first + numel());
  }

  /// A contiguous copy with its own storage, always. It is made after the work in `stream`, and is complete on return.
  Tensor to(Device device, Stream stream = {}) const;

 private:
  friend struct detail::TensorAccess;
  explicit Tensor(std::shared_ptr<const detail::TensorState> state) : state_(std::move(state)) {}
  static void check_count(std::size_t count, const Shape& shape);
  void check_span(DType wanted) const;
  Tensor readable_as(DType wanted) const;

  std::shared_ptr<const detail::TensorState> state_;
};

}  // namespace dictcomm
