// The functions on values that may have to touch a device.
#include <dictcomm/codec.hpp>

#include "runtime/device/tensor_moves.hpp"
#include "serialization/frame.hpp"
#include "serialization/packed.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm {
namespace {

using detail::Gpu;

constexpr detail::DeviceMemory kCudaMemory{
    .allocate = [](std::size_t size,
                   Device device) { return Gpu::open(device).result(size, detail::wait_outside_call); },
    .to_host =
        [](const Tensor& tensor) {
          detail::Queue queue = detail::after_all_streams(tensor.device());
          return detail::copy_tensors(queue, std::array{&tensor}, Device())[0];
        }};

Bytes encode_as(std::uint32_t version, const Dict& dict) {
  // The tensors of the first device come over in one copy. Any on further devices are read one by one.
  std::vector<Value*> tensors;
  detail::find_tensors(const_cast<Dict&>(dict), false, tensors);
  if (tensors.empty()) return detail::encode_frame(dict, version);
  const Device device = tensors[0]->as<Tensor>().device();
  Dict copy = dict;
  tensors.clear();
  detail::find_tensors(copy, false, tensors);
  std::erase_if(tensors, [device](const Value* value) { return value->as<Tensor>().device() != device; });
  detail::Queue queue = detail::after_all_streams(device);
  detail::relocate(queue, tensors, Device());
  return detail::encode_frame(copy, version);
}

}  // namespace

Device Device::cuda(int index) {
  if (index < 0) throw Error(Errc::invalid_argument, "there is no CUDA device " + std::to_string(index));
  Device device;
  device.memory_ = &kCudaMemory;
  device.index_ = index;
  return device;
}

Tensor Tensor::to(Device target, Stream stream) const {
  if (device().is_host() && target.is_host()) {
    Tensor copy = empty(dtype(), shape());
    detail::pack(*this, detail::data_of(copy));
    return copy;
  }
  // A copy between two GPUs that nobody has probed could be zeros, so it goes through the host.
  // The stream could be either one's.
  if (!device().is_host() && !target.is_host() && device() != target) {
    detail::after_all_streams(target);
    return detail::readable(*this).to(target);
  }
  detail::Queue queue(Gpu::open(target.is_host() ? device() : target), stream);
  if (device().is_host())
    queue.drain();  // the stream may still be writing this memory, which the host is about to read
  return detail::copy_tensors(queue, std::array{this}, target)[0];
}

Bytes encode(const Dict& dict) { return encode_as(detail::kFrameVersion, dict); }

Bytes detail::packed::encode(const Dict& dict) {
  if (header_of(dict).depth > kDefaultMaxDepth) throw_too_deep(kDefaultMaxDepth);
  return encode_as(kPackedFrameVersion, dict);
}

}  // namespace dictcomm
