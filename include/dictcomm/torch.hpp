// For LibTorch programs. It is compiled with the program's own LibTorch; the library links none.
// Whatever does not fit throws `invalid_argument`, on the calling rank alone.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <dictcomm/detail/exchange.hpp>
#include <dictcomm/dictcomm.hpp>

// Nothing here is named `torch` or `at`, which would be ambiguous after `using namespace dictcomm`.
namespace dictcomm {
namespace detail {

constexpr at::ScalarType torch_type(DType dtype) {
  using enum at::ScalarType;
  constexpr at::ScalarType kTypes[] = {Bool,   Byte,         Char,          UInt16,        Short,      UInt32,
                                       Int,    UInt64,       Long,          Half,          BFloat16,   Float,
                                       Double, ComplexFloat, ComplexDouble, Float8_e4m3fn, Float8_e5m2};
  static_assert(std::size(kTypes) == kDTypeCount);
  return kTypes[static_cast<int>(dtype)];
}

inline at::Device torch_device(Device device) {
  if (device.is_host()) return at::kCPU;
  if (!std::in_range<at::DeviceIndex>(device.index())) {
    refuse_exchange("torch has no CUDA device " + std::to_string(device.index()));
  }
  return {at::kCUDA, static_cast<at::DeviceIndex>(device.index())};
}

/// Why a tensor's memory does not simply hold its elements, if it does not.
inline const char* torch_obstacle(const at::Tensor& tensor) {
  if (!tensor.defined()) return "is undefined; leave its key out";
  if (tensor.is_nested()) return "is nested; pass the parts of unbind() as a List";
  if (tensor.is_mkldnn()) return "has oneDNN's layout; call to_dense() first";
  if (tensor.layout() != at::kStrided) return "is sparse; call to_dense() first, or pass its indices and values";
  if (tensor.is_quantized()) return "is quantized; call dequantize() or int_repr() first";
  if (tensor.is_meta()) return "is a meta tensor, which has no data";
  if (!tensor.is_cpu() && !tensor.is_cuda()) return "is on neither the CPU nor a CUDA device; call cpu() first";
  if (tensor.is_conj()) return "has its conjugate bit set; call resolve_conj() first";
  if (tensor.is_neg()) return "has its negative bit set; call resolve_neg() first";
  if (tensor.key_set().has(c10::DispatchKey::Functionalize))
    return "is a functional tensor; make the call outside functionalization";
  if (!tensor.has_storage() || tensor._is_zerotensor()) return "has no memory of its own; call clone() first";
  if (tensor.storage().device_type() == at::kMeta) return "is a fake tensor, which has no data";
  if (tensor.numel() == 0) return nullptr;
  if (tensor.storage().nbytes() < at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                                   static_cast<std::size_t>(tensor.storage_offset())))
    return "ends past its storage, which has been freed or shrunk, as by sharding; pass it while it is whole";
  if (tensor.storage().data() == nullptr) return "has no memory of its own; pass the tensor that it wraps";
  return nullptr;
}

inline Tensor view_torch(const at::Tensor& tensor, std::string_view key = {}) {
  const auto refuse = [key](const std::string& why) {
    refuse_exchange("from_torch: " + (key.empty() ? "the tensor" : '"' + std::string(key) + '"') + ' ' + why);
  };
  if (const char* obstacle = torch_obstacle(tensor)) refuse(obstacle);
  int type = 0;
  while (type < kDTypeCount && torch_type(static_cast<DType>(type)) != tensor.scalar_type()) ++type;
  if (type == kDTypeCount)
    refuse("is " + std::string(c10::toString(tensor.scalar_type())) + ", which no DType matches");

  const auto dtype = static_cast<DType>(type);
  const Shape shape(std::span(tensor.sizes().data(), tensor.sizes().size()));
  const Strides strides(std::span(tensor.strides().data(), tensor.strides().size()));
  const Device device = tensor.is_cuda() ? Device::cuda(tensor.get_device()) : Device();
  // The storage, since the tensor would keep its graph alive, and would let go of this memory in set_data().
  const auto owner = std::make_shared<at::Storage>(tensor.storage());
  // Backward may need what an operation has produced, and could not tell that it had been overwritten.
  if (!tensor.is_leaf()) return Tensor::view(tensor.const_data_ptr(), dtype, shape, strides, device, owner);
  return Tensor::view(tensor.mutable_data_ptr(), dtype, shape, strides, device, owner);
}

template <class NamedTensors>
Dict view_named(const NamedTensors& tensors) {
  Dict dict;
  for (const auto& item : tensors) {
    if (item.value().defined()) dict[item.key()] = view_torch(item.value(), item.key());
  }
  return dict;
}

/// The first device that anything in `value` lies on, or else the host.
inline Device first_device(const Value& value);
inline Device first_device(const Dict& dict) {
  for (const auto& entry : dict) {
    if (const Device device = first_device(entry.value); !device.is_host()) return device;
  }
  return {};
}
inline Device first_device(const Value& value) {
  if (value.kind() == Value::Kind::tagged) return first_device(value.untagged());
  if (value.kind() == Value::Kind::tensor) return value.as<Tensor>().device();
  if (value.kind() == Value::Kind::dict) return first_device(value.as<Dict>());
  if (value.kind() != Value::Kind::list) return {};
  for (const Value& item : value.as<List>()) {
    if (const Device device = first_device(item); !device.is_host()) return device;
  }
  return {};
}

template <class TorchStream>
Stream native_stream(const TorchStream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return static_cast<CUstream_st*>(stream.native_handle());
  } else {
    if (stream.id() == 0) return {};
    refuse_exchange("this LibTorch has no Stream::native_handle; set `stream` to at::cuda::getCurrentCUDAStream()");
  }
}

/// torch::nn::Module, by its shape, which spares this header all of ATen's operators.
template <class T>
concept TorchModule = requires(const T& module) {
  module.named_parameters().begin()->key();
  module.named_buffers().begin()->key();
};

}  // namespace detail

/// A view that keeps the tensor's memory alive, though not through a resizing of its storage. Autograd sees neither
/// reads nor writes through it: see mark_written. The view of a tensor that has a grad_fn is read-only.
inline Tensor from_torch(const at::Tensor& tensor) { return detail::view_torch(tensor); }

/// A tensor that shares this one's memory and keeps it alive. It does not require grad, and cannot grow.
inline at::Tensor to_torch(const Tensor& tensor) {
  if (!tensor.is_writable()) {
    detail::refuse_exchange("to_torch: torch has no read-only tensors; copy this one with Tensor::to");
  }
  const Shape& shape = tensor.shape();
  const Strides strides = tensor.strides();
  std::vector<std::int64_t> steps(strides.begin(), strides.end());
  for (std::size_t d = 0; d < steps.size(); ++d) {
    if (steps[d] >= 0) continue;
    if (shape[d] > 1) detail::refuse_exchange("to_torch: torch has no negative strides; copy with Tensor::to");
    steps[d] = 1;  // never taken
  }
  const at::Device device = detail::torch_device(tensor.device());
  return at::for_blob(tensor.raw_data(), at::IntArrayRef(shape.begin(), shape.size()))
      .strides(steps)
      .context(new Tensor(tensor), [](void* owner) { delete static_cast<Tensor*>(owner); })
      .options(at::TensorOptions(device).dtype(detail::torch_type(tensor.dtype())))
      .target_device(device)
      .make_tensor();
}
inline at::Tensor to_torch(const Value& value) { return to_torch(value.as<Tensor>()); }

/// Tells autograd of a write through a view, so that a backward pass which had saved the old values throws.
inline void mark_written(const at::Tensor& tensor) {
  if (tensor.defined() && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

/// Views of a torch::nn::Module's parameters, under names such as "encoder.weight".
template <detail::TorchModule Module>
Dict parameters_of(const Module& module) {
  return detail::view_named(module.named_parameters());
}

template <detail::TorchModule Module>
Dict buffers_of(const Module& module) {
  return detail::view_named(module.named_buffers());
}

/// Views of the gradients that are defined now. Take them anew after each backward pass: zero_grad() drops them.
template <detail::TorchModule Module>
Dict gradients_of(const Module& module) {
  auto gradients = module.named_parameters();
  for (auto& item : gradients) item.value() = item.value().defined() ? item.value().grad() : at::Tensor();
  return detail::view_named(gradients);
}

/// Gives each parameter that has no gradient the one that a reduction with `missing` set has added to `gradients`.
template <detail::TorchModule Module>
void adopt_gradients(Module& module, const Dict& gradients) {
  for (const auto& item : module.named_parameters()) {
    const at::Tensor& parameter = item.value();
    if (!gradients.contains(item.key()) || gradients.at(item.key()).is_null() || parameter.grad().defined()) continue;
    at::Tensor gradient = to_torch(gradients.at(item.key()));
    if (gradient.sizes() != parameter.sizes() || gradient.scalar_type() != parameter.scalar_type() ||
        gradient.device() != parameter.device()) {
      detail::refuse_exchange("adopt_gradients: \"" + item.key() +
                              "\" differs from its parameter in shape, dtype or device");
    }
    parameter.mutable_grad() = std::move(gradient);
  }
}

/// Torch's current stream on this thread for `device`. For the host it is the default stream, and touches no GPU.
inline Stream torch_stream(Device device) {
  if (device.is_host()) return {};
  if (!c10::impl::hasDeviceGuardImpl(at::kCUDA)) {
    detail::refuse_exchange("torch_stream: a tensor is on a CUDA device, but the program has no LibTorch with CUDA");
  }
  return detail::native_stream(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(detail::torch_device(device)));
}

/// A DeviceAllocator that draws on torch's cache. That is ordered by torch's current stream, so for any other, as in an
/// async call, this gives null.
inline std::shared_ptr<void> torch_allocator(std::size_t bytes, Device device, Stream stream) {
  try {
    if (torch_stream(device).handle != stream.handle) return nullptr;
  } catch (const Error&) {
    return nullptr;  // torch has no CUDA, or does not tell its stream
  }
  const at::Tensor block =
      at::empty({static_cast<std::int64_t>(bytes)}, at::TensorOptions(detail::torch_device(device)).dtype(at::kByte));
  return {std::make_shared<at::Storage>(block.storage()), block.mutable_data_ptr()};
}

/// `options`, with torch's current stream for the device of `dict`'s tensors and torch's allocator, unless they name
/// their own.
template <class Options>
Options on_torch_stream(const Dict& dict, Options options) {
  if (options.stream.handle == nullptr) options.stream = torch_stream(detail::first_device(dict));
  if constexpr (requires { options.allocator; }) {
    if (!options.allocator) options.allocator = torch_allocator;
  }
  return options;
}

/// A Communicator whose calls come after the work in torch's current stream. It does not convert to a Communicator,
/// through which the stream would be lost without a word.
class TorchCommunicator : private Communicator {
 public:
  explicit TorchCommunicator(Communicator&& plain) : Communicator(std::move(plain)) {}
  static TorchCommunicator connect(const Config& config = {}) {
    return TorchCommunicator(Communicator::connect(config));
  }
  /// For code that passes its streams itself.
  Communicator& plain() { return *this; }

  using Communicator::abort;
  using Communicator::agree;
  using Communicator::all_gather_object;
  using Communicator::barrier;
  using Communicator::commit;
  using Communicator::join;
  using Communicator::local_rank;
  using Communicator::lost;
  using Communicator::original_rank;
  using Communicator::rank;
  using Communicator::size;
  using Communicator::stats;

  [[nodiscard]] Reduced all_reduce(const Dict& dict, const ReduceOptions& options = {},
                                   CallSite site = CallSite::here()) {
    return plain().all_reduce(dict, on_torch_stream(dict, options), site);
  }
  template <detail::Number T>
  [[nodiscard]] Value all_reduce(T number, const ReduceOptions& options = {}, CallSite site = CallSite::here()) {
    return plain().all_reduce(number, options, site);
  }
  Contributions all_reduce_in_place(Dict& dict, const ReduceOptions& options = {}, CallSite site = CallSite::here()) {
    return plain().all_reduce_in_place(dict, on_torch_stream(dict, options), site);
  }
  [[nodiscard]] std::vector<Dict> all_gather(const Dict& dict, const GatherOptions& options = {},
                                             CallSite site = CallSite::here()) {
    return plain().all_gather(dict, on_torch_stream(dict, options), site);
  }
  [[nodiscard]] std::vector<Dict> gather(const Dict& dict, int root, const GatherOptions& options = {},
                                         CallSite site = CallSite::here()) {
    return plain().gather(dict, root, on_torch_stream(dict, options), site);
  }
  void gather_each(const Dict& dict, int root, const std::function<void(int, Dict)>& take,
                   const GatherOptions& options = {}, CallSite site = CallSite::here()) {
    plain().gather_each(dict, root, take, on_torch_stream(dict, options), site);
  }
  [[nodiscard]] Dict scatter(const std::vector<Dict>& parts, int root, const GatherOptions& options = {},
                             CallSite site = CallSite::here()) {
    return plain().scatter(parts, root, rank() == root ? for_parts(parts, options) : for_parts({}, options), site);
  }
  [[nodiscard]] std::vector<Dict> all_to_all(const std::vector<Dict>& parts, const GatherOptions& options = {},
                                             CallSite site = CallSite::here()) {
    return plain().all_to_all(parts, for_parts(parts, options), site);
  }
  void send(const Dict& dict, int to, const GatherOptions& options = {}, CallSite site = CallSite::here()) {
    plain().send(dict, to, on_torch_stream(dict, options), site);
  }
  [[nodiscard]] Dict recv(int from, const GatherOptions& options = {}, CallSite site = CallSite::here()) {
    return plain().recv(from, for_parts({}, options), site);
  }
  [[nodiscard]] Dict broadcast(const Dict& dict, int root, const GatherOptions& options = {},
                               CallSite site = CallSite::here()) {
    return plain().broadcast(dict, root, on_torch_stream(dict, options), site);
  }
  void broadcast_in_place(Dict& dict, int root, const GatherOptions& options = {}, CallSite site = CallSite::here()) {
    plain().broadcast_in_place(dict, root, on_torch_stream(dict, options), site);
  }
  /// Overwrites the module's parameters and buffers with the root's, and marks them written on every rank.
  template <detail::TorchModule Module>
  void broadcast_in_place(Module& module, int root, const GatherOptions& options = {},
                          CallSite site = CallSite::here()) {
    Dict state{{"parameters", parameters_of(module)}, {"buffers", buffers_of(module)}};
    broadcast_in_place(state, root, options, site);
    for (const auto& item : module.named_parameters()) mark_written(item.value());
    for (const auto& item : module.named_buffers()) mark_written(item.value());
  }

  [[nodiscard]] Future<Reduced> all_reduce_async(Dict dict, const ReduceOptions& options = {},
                                                 CallSite site = CallSite::here()) {
    const ReduceOptions ordered = on_torch_stream(dict, options);
    return plain().all_reduce_async(std::move(dict), ordered, site);
  }
  [[nodiscard]] Future<Contributions> all_reduce_in_place_async(Dict& dict, const ReduceOptions& options = {},
                                                                CallSite site = CallSite::here()) {
    return plain().all_reduce_in_place_async(dict, on_torch_stream(dict, options), site);
  }
  [[nodiscard]] Future<std::vector<Dict>> all_gather_async(Dict dict, const GatherOptions& options = {},
                                                           CallSite site = CallSite::here()) {
    const GatherOptions ordered = on_torch_stream(dict, options);
    return plain().all_gather_async(std::move(dict), ordered, site);
  }

  TorchCommunicator split(int color, const CallOptions& options = {}, CallSite site = CallSite::here()) {
    return TorchCommunicator(plain().split(color, options, site));
  }
  [[nodiscard]] TorchCommunicator recover(const RecoverOptions& options = {}, CallSite site = CallSite::here()) {
    return TorchCommunicator(plain().recover(options, site));
  }

 private:
  static GatherOptions for_parts(std::span<const Dict> parts, const GatherOptions& options) {
    for (const Dict& part : parts) {
      if (!detail::first_device(part).is_host()) return on_torch_stream(part, options);
    }
    return on_torch_stream({}, options);
  }
};

}  // namespace dictcomm
