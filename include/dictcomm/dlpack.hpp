// Tensors to and from DLPack, without copies. It is compiled with the program's own dlpack.h, version 0.6 or later.
// DLPack carries no stream: pass the producer's in a call's `stream`. Whatever does not fit throws `invalid_argument`.
#pragma once
// All copies of dlpack.h share one include guard, and LibTorch's other headers need one as new as its own.
#ifndef DLPACK_DLPACK_H_
#if __has_include(<ATen/dlpack.h>)
#include <ATen/dlpack.h>
#elif __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#else
#error \
    "<dictcomm/dlpack.hpp> needs DLPack's header: put dlpack/dlpack.h on the include path, or include your copy first"
#endif
#endif

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include <dictcomm/detail/exchange.hpp>
#include <dictcomm/tensor.hpp>

namespace dictcomm {
namespace detail {

/// DLDataTypeCode by number, since older headers lack the names for bool and the 8-bit floats.
constexpr DLDataType dlpack_type(DType dtype) {
  constexpr std::uint8_t kCodes[] = {6, 1, 0, 1, 0, 1, 0, 1, 0, 2, 4, 2, 2, 5, 5, 10, 12};
  static_assert(sizeof(kCodes) == kDTypeCount);
  return {kCodes[static_cast<int>(dtype)], static_cast<std::uint8_t>(8 * item_size(dtype)), 1};
}

inline DType dtype_from_dlpack(DLDataType type) {
  for (int i = 0; i < kDTypeCount; ++i) {
    const DLDataType known = dlpack_type(static_cast<DType>(i));
    if (type.code == known.code && type.bits == known.bits && type.lanes == 1) return static_cast<DType>(i);
  }
  refuse_exchange("from_dlpack: no DType has DLPack's type code " + std::to_string(type.code) + " with " +
                  std::to_string(type.bits) + " bits and " + std::to_string(type.lanes) + " lanes");
}

inline Device device_from_dlpack(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
  refuse_exchange("from_dlpack: DLPack's device type " + std::to_string(device.device_type) +
                  " is none of kDLCPU, kDLCUDA and kDLCUDAHost; copy the tensor to one of them");
}

inline Tensor view_dlpack(const DLTensor& source, bool writable, std::shared_ptr<const void> owner) {
  if (source.ndim < 0) refuse_exchange("from_dlpack: ndim is " + std::to_string(source.ndim));
  if (source.ndim > 0 && source.shape == nullptr) refuse_exchange("from_dlpack: the shape is a null pointer");
  const DType dtype = dtype_from_dlpack(source.dtype);
  const Device device = device_from_dlpack(source.device);
  using Extents = std::span<const std::int64_t>;
  const Shape shape(Extents(source.shape, static_cast<std::size_t>(source.ndim)));
  const Strides strides(Extents(source.strides, source.strides == nullptr ? 0 : shape.size()));
  void* const data = source.data == nullptr ? nullptr : static_cast<std::byte*>(source.data) + source.byte_offset;
  if (writable) return Tensor::view(data, dtype, shape, strides, device, std::move(owner));
  return Tensor::view(static_cast<const void*>(data), dtype, shape, strides, device, std::move(owner));
}

struct DLPackDeleter {
  template <class Managed>
  void operator()(Managed* managed) const noexcept {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
};

template <class Managed>
std::shared_ptr<const void> own_dlpack(Managed* managed) {
  if (managed == nullptr) refuse_exchange("from_dlpack: the managed tensor is a null pointer");
  return std::shared_ptr<Managed>(managed, DLPackDeleter());
}

}  // namespace detail

/// Owns a DLManagedTensor or DLManagedTensorVersioned. `release()` hands it to a consumer that calls the deleter;
/// `->dl_tensor` lends it to one that does not.
template <class Managed>
using DLPackPtr = std::unique_ptr<Managed, detail::DLPackDeleter>;

namespace detail {

template <class Managed>
DLPackPtr<Managed> export_dlpack(const Tensor& tensor) {
  struct Holder {
    Tensor tensor;
    Shape shape;  // a copy, because DLTensor's pointer to it is not const
    Strides strides;
    Managed managed;
  };
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the device is set below
  auto* const holder = new Holder{tensor, tensor.shape(), tensor.strides(), {}};
  holder->managed.manager_ctx = holder;
  holder->managed.deleter = [](Managed* self) { delete static_cast<Holder*>(self->manager_ctx); };
  DLTensor& target = holder->managed.dl_tensor;
  target.data = tensor.numel() == 0 ? nullptr : tensor.raw_data();
  target.device = tensor.device().is_host() ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, tensor.device().index()};
  target.ndim = static_cast<int>(holder->shape.size());
  target.dtype = dlpack_type(tensor.dtype());
  target.shape = const_cast<std::int64_t*>(holder->shape.begin());
  target.strides = const_cast<std::int64_t*>(holder->strides.begin());
  return DLPackPtr<Managed>(&holder->managed);
}

}  // namespace detail

/// A view of `source`'s memory, which must outlive every copy; `owner` lives that long. Pinned memory is the host's.
inline Tensor from_dlpack(const DLTensor& source, std::shared_ptr<const void> owner = {}) {
  return detail::view_dlpack(source, true, std::move(owner));
}

/// Takes `source` over, even if it throws. The deleter runs once, on the thread that drops the last copy.
inline Tensor from_dlpack(DLManagedTensor* source) {
  const auto owner = detail::own_dlpack(source);
  return detail::view_dlpack(source->dl_tensor, true, owner);
}

/// Shares `tensor`'s memory and keeps it alive. A read-only tensor is refused, since this type cannot say so.
inline DLPackPtr<DLManagedTensor> to_dlpack(const Tensor& tensor) {
  if (!tensor.is_writable()) {
    detail::refuse_exchange(
        "to_dlpack: a DLManagedTensor cannot be marked read-only; use to_dlpack_versioned, or copy with Tensor::to");
  }
  return detail::export_dlpack<DLManagedTensor>(tensor);
}

#if defined(DLPACK_MAJOR_VERSION) && DLPACK_MAJOR_VERSION == 1

/// Takes `source` over, even if it throws. If it is flagged read-only, the in-place calls refuse the result.
inline Tensor from_dlpack(DLManagedTensorVersioned* source) {
  const auto owner = detail::own_dlpack(source);
  if (source->version.major != 1) {
    detail::refuse_exchange("from_dlpack: the tensor has DLPack's major version " +
                            std::to_string(source->version.major) + ", and only 1 can be read");
  }
  return detail::view_dlpack(source->dl_tensor, (source->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0, owner);
}

/// Shares `tensor`'s memory and keeps it alive. A view of const memory is flagged read-only.
inline DLPackPtr<DLManagedTensorVersioned> to_dlpack_versioned(const Tensor& tensor) {
  auto managed = detail::export_dlpack<DLManagedTensorVersioned>(tensor);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed->flags = tensor.is_writable() ? 0 : DLPACK_FLAG_BITMASK_READ_ONLY;
  return managed;
}

#endif

}  // namespace dictcomm
