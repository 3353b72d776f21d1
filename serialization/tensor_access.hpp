#pragma once
// What the library needs of a Tensor beyond its public face.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include <dictcomm/detail/byte_stream.hpp>
#include <dictcomm/tensor.hpp>

namespace dictcomm::detail {

inline constexpr std::size_t kMaxDimensions = 64;

struct TensorAccess {
  static const TensorState& state(const Tensor& tensor) { return *tensor.state_; }
  static long owners(const Tensor& tensor) { return tensor.state_.use_count(); }
  static Tensor make(std::shared_ptr<const TensorState> state) { return Tensor(std::move(state)); }
};

/// The number of elements; nothing for a negative extent, or where the bytes could not be counted in 63 bits.
inline std::optional<std::size_t> element_count(std::span<const std::int64_t> shape) {
  std::int64_t bound = 16;  // the widest element; empty dimensions count as 1, so that strides cannot overflow either
  bool empty = false;
  for (const std::int64_t extent : shape) {
    empty |= extent == 0;
    if (extent < 0 || (extent != 0 && __builtin_mul_overflow(bound, extent, &bound))) return std::nullopt;
  }
  return empty ? 0 : static_cast<std::size_t>(bound / 16);
}

inline std::byte* data_of(const Tensor& tensor) { return static_cast<std::byte*>(tensor.raw_data()); }

/// Calls `visit(offset, length)`, in elements, for each run of adjacent elements, in row-major order.
template <class Visit>
void for_each_run(const Tensor& tensor, Visit&& visit) {
  if (tensor.numel() == 0) return;
  if (tensor.is_contiguous()) return visit(std::int64_t{0}, tensor.numel());
  const Shape& shape = tensor.shape();
  const auto strides = TensorAccess::state(tensor).strides;
  std::size_t outer = shape.size();
  std::int64_t length = 1;
  while (shape[outer - 1] == 1 || strides[outer - 1] == length) length *= shape[--outer];
  std::int64_t index[kMaxDimensions] = {};
  std::int64_t offset = 0;
  for (std::size_t runs = tensor.numel() / static_cast<std::size_t>(length); runs > 0; --runs) {
    visit(offset, static_cast<std::size_t>(length));
    for (std::size_t d = outer; d-- > 0; index[d] = 0) {
      if (++index[d] < shape[d]) {
        offset += strides[d];
        break;
      }
      offset -= strides[d] * (shape[d] - 1);
    }
  }
}

/// Copy between a host tensor of any strides and its elements in row-major order.
void pack(const Tensor& tensor, std::byte* packed);
void unpack(const std::byte* packed, const Tensor& tensor);

/// The memory of one kind of device. Each Device carries its own, so this layer need know none.
struct DeviceMemory {
  std::shared_ptr<std::byte> (*allocate)(std::size_t size, Device device);
  Tensor (*to_host)(const Tensor& tensor);

  static const DeviceMemory& of(Device device) { return *device.memory_; }
};

/// A contiguous host tensor with the same elements: the tensor itself, if it is one.
Tensor readable(const Tensor& tensor);

}  // namespace dictcomm::detail
