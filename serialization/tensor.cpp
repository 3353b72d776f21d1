#include <fmt/format.h>

#include <dictcomm/tensor.hpp>

#include "base/buffer_pool.hpp"
#include "base/copy.hpp"
#include "base/element.hpp"
#include "serialization/describe.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm {
namespace {

using detail::describe;

[[noreturn]] void refuse(const std::string& why) { throw Error(Errc::invalid_argument, why); }

std::size_t checked_count(DType dtype, const Shape& shape) {
  if (static_cast<unsigned>(dtype) >= detail::kDTypeCount)
    refuse(fmt::format("{} is no DType", static_cast<int>(dtype)));
  if (shape.size() > detail::kMaxDimensions) {
    refuse(fmt::format("a tensor has at most {} dimensions, not {}", detail::kMaxDimensions, shape.size()));
  }
  const auto count = detail::element_count(shape);
  if (!count) refuse(fmt::format("the shape {} has a negative extent or too many elements", describe(shape)));
  return *count;
}

bool is_row_major(const Shape& shape, const Strides& strides) {
  std::int64_t expected = 1;
  for (std::size_t d = shape.size(); d-- > 0; expected *= shape[d]) {
    if (shape[d] != 1 && strides[d] != expected) return false;
  }
  return true;
}

struct OwnedState {
  detail::TensorState state;
  Strides strides;
  std::shared_ptr<const void> owner;
};

Tensor make_view(void* data, bool writable, DType dtype, const Shape& shape, Strides strides, Device device,
                 std::shared_ptr<const void> owner) {
  const std::size_t count = checked_count(dtype, shape);
  if (strides.size() != 0 && strides.size() != shape.size()) {
    refuse(fmt::format("the strides {} do not fit the shape {}", describe(strides), describe(shape)));
  }
  if (count != 0) {
    const std::size_t alignment = item_size(dtype) / (detail::is_complex(dtype) ? 2 : 1);
    if (data == nullptr) refuse("a view of " + describe(dtype, shape) + " has a null pointer");
    if (reinterpret_cast<std::uintptr_t>(data) % alignment != 0) {
      refuse(fmt::format("a view of {} must be aligned to {} bytes", describe(dtype, shape), alignment));
    }
  }
  const bool is_contiguous = strides.size() == 0 || count == 0 || is_row_major(shape, strides);
  auto owned =
      std::make_shared<OwnedState>(OwnedState{{data, count, dtype, shape}, std::move(strides), std::move(owner)});
  owned->state.device = device;
  owned->state.writable = writable;
  if (!is_contiguous) owned->state.strides = owned->strides;
  return detail::TensorAccess::make({owned, &owned->state});
}

/// Calls `copy(element, packed offset, bytes)` for each run. Single elements get a constant size, and so no call.
template <class Copy>
void copy_runs(const Tensor& tensor, Copy copy) {
  std::byte* const data = detail::data_of(tensor);
  const auto run = [&]<std::int64_t Size>() {
    std::size_t done = 0;
    detail::for_each_run(tensor, [&](std::int64_t offset, std::size_t length) {
      length == 1 ? copy(data + offset * Size, done, Size) : copy(data + offset * Size, done, length * Size);
      done += length * Size;
    });
  };
  // clang-format off
  switch (item_size(tensor.dtype())) {
    case 1: return run.template operator()<1>();
    case 2: return run.template operator()<2>();
    case 4: return run.template operator()<4>();
    case 8: return run.template operator()<8>();
    default: return run.template operator()<16>();
  }
  // clang-format on
}

}  // namespace

void detail::pack(const Tensor& tensor, std::byte* packed) {
  if (tensor.is_contiguous() && tensor.numel() != 0) {
    copy_bytes(packed, data_of(tensor), tensor.byte_size());
    return;
  }
  copy_runs(tensor,
            [packed](std::byte* run, std::size_t at, std::size_t size) { std::memcpy(packed + at, run, size); });
}

void detail::unpack(const std::byte* packed, const Tensor& tensor) {
  copy_runs(tensor,
            [packed](std::byte* run, std::size_t at, std::size_t size) { std::memcpy(run, packed + at, size); });
}

Tensor detail::readable(const Tensor& tensor) {
  if (!tensor.device().is_host()) return DeviceMemory::of(tensor.device()).to_host(tensor);
  if (tensor.is_contiguous()) return tensor;
  Tensor copy = Tensor::empty(tensor.dtype(), tensor.shape());
  pack(tensor, data_of(copy));
  return copy;
}

Tensor::Tensor() {
  static const auto* const none = new Tensor(empty(DType::f32, {0}));
  state_ = none->state_;
}

Tensor Tensor::empty(DType dtype, const Shape& shape, Device device) {
  const std::size_t size = checked_count(dtype, shape) * item_size(dtype);
  detail::Buffer buffer =
      device.is_host() ? detail::allocate_buffer(size) : detail::DeviceMemory::of(device).allocate(size, device);
  std::byte* const data = buffer.get();
  return make_view(data, true, dtype, shape, {}, device, std::move(buffer));
}

Tensor Tensor::view(void* data, DType dtype, const Shape& shape, Strides strides, Device device,
                    std::shared_ptr<const void> owner) {
  return make_view(data, true, dtype, shape, std::move(strides), device, std::move(owner));
}

Tensor Tensor::view(const void* data, DType dtype, const Shape& shape, Strides strides, Device device,
                    std::shared_ptr<const void> owner) {
  return make_view(const_cast<void*>(data), false, dtype, shape, std::move(strides), device, std::move(owner));
}

Strides Tensor::strides() const {
  if (!is_contiguous()) return state_->strides;
  std::vector<std::int64_t> strides(shape().size(), 1);
  for (std::size_t d = strides.size(); d-- > 1;) strides[d - 1] = strides[d] * std::max<std::int64_t>(shape()[d], 1);
  return strides;
}

void Tensor::check_count(std::size_t count, const Shape& shape) {
  if (checked_count(DType::u8, shape) != count) {
    refuse(fmt::format("{} elements do not fill the shape {}", count, describe(shape)));
  }
}

void Tensor::check_span(DType wanted) const {
  if (wanted != dtype()) refuse(fmt::format("{} was read as {}", describe(dtype(), shape()), name(wanted)));
  if (!device().is_host() || !is_contiguous()) {
    refuse(fmt::format("data() needs a contiguous host tensor, which this {} is not; use to_vector() or to(Device{{}})",
                       describe(dtype(), shape())));
  }
}

Tensor Tensor::readable_as(DType wanted) const {
  Tensor source = detail::readable(*this);
  if (wanted == DType::f32 && !detail::is_integral(dtype()) && item_size(dtype()) < 4) {
    Tensor wide = empty(wanted, shape());
    const std::byte* element = detail::data_of(source);
    for (float& out : wide.data<float>()) {
      out = static_cast<float>(detail::read_scalar(dtype(), element).real);
      element += item_size(dtype());
    }
    return wide;
  }
  source.check_span(wanted);
  return source;
}

}  // namespace dictcomm
