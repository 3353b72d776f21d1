#include "runtime/device/tensor_moves.hpp"

#include "serialization/buffer_pool.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

std::size_t padded_size(const Tensor& tensor) { return round_up(tensor.byte_size(), kAlignment); }

void find_tensors(Value& value, bool on_host, std::vector<Value*>& found) {
  const Value::Kind kind = bare(value).kind();
  if (kind == Value::Kind::tensor && value.as<Tensor>().device().is_host() == on_host) found.push_back(&value);
  if (kind == Value::Kind::dict) detail::find_tensors(value.as<Dict>(), on_host, found);
  if (kind != Value::Kind::list) return;
  for (Value& item : value.as<List>()) find_tensors(item, on_host, found);
}

}  // namespace

std::size_t packed_size(TensorList tensors) {
  std::size_t size = 0;
  for (const Tensor* tensor : tensors) size += padded_size(*tensor);
  return size;
}

Strided strided(const Tensor& tensor) {
  return {data_of(tensor), item_size(tensor.dtype()), tensor.shape(), TensorAccess::state(tensor).strides};
}

void pack_on_device(Queue& queue, TensorList tensors, std::byte* packed) {
  for (const Tensor* tensor : tensors) {
    tensor->is_contiguous() ? queue.move(data_of(*tensor), packed, tensor->byte_size())
                            : queue.pack(strided(*tensor), packed);
    packed += padded_size(*tensor);
  }
}

std::vector<Tensor> copy_tensors(Queue& queue, TensorList tensors, Device to) {
  std::vector<Tensor> copies;
  if (tensors.empty()) return copies;
  const std::size_t size = packed_size(tensors);
  const Buffer buffer = to.is_host() ? allocate_buffer(size) : queue.gpu().result(size);
  const Tensor& first = *tensors[0];
  const bool is_packed = tensors.size() == 1 && first.is_contiguous();
  if (!to.is_host()) queue.keep(buffer);
  if (first.device().is_host()) {
    const Buffer packed = is_packed ? nullptr : allocate_buffer(size);
    for (std::size_t i = 0, at = 0; !is_packed && i < tensors.size(); at += padded_size(*tensors[i++]))
      pack(*tensors[i], packed.get() + at);
    is_packed ? queue.upload(data_of(first), buffer.get(), first.byte_size())
              : queue.upload(packed.get(), buffer.get(), size);
  } else if (!to.is_host()) {
    pack_on_device(queue, tensors, buffer.get());
  } else if (is_packed) {
    queue.download(data_of(first), buffer.get(), first.byte_size());
  } else {
    std::byte* packed = queue.keep(queue.gpu().scratch(size));
    pack_on_device(queue, tensors, packed);
    queue.download(packed, buffer.get(), size);
  }
  queue.finish();

  copies.reserve(tensors.size());
  std::byte* next = buffer.get();
  for (const Tensor* tensor : tensors) {
    copies.push_back(Tensor::view(next, tensor->dtype(), tensor->shape(), {}, to, buffer));
    next += padded_size(*tensor);
  }
  return copies;
}

void relocate(Queue& queue, std::span<Value* const> tensors, Device to) {
  std::vector<const Tensor*> sources;
  sources.reserve(tensors.size());
  for (const Value* value : tensors) sources.push_back(&value->as<Tensor>());
  std::vector<Tensor> copies = copy_tensors(queue, sources, to);
  for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i]->as<Tensor>() = std::move(copies[i]);
}

void write_back(Queue& queue, std::span<const WriteBack> results) {
  std::size_t size = 0;
  for (const auto& [elements, tensor] : results) size += padded_size(*tensor);
  if (size == 0) return;
  const Buffer host = allocate_buffer(size);
  std::byte* const device = queue.keep(queue.gpu().scratch(size));
  std::size_t at = 0;
  for (const auto& [elements, tensor] : results) {
    std::copy_n(elements, tensor->byte_size(), host.get() + at);
    at += padded_size(*tensor);
  }
  queue.upload(host.get(), device, size);
  at = 0;
  for (const auto& [elements, tensor] : results) {
    queue.unpack(device + at, strided(*tensor));
    at += padded_size(*tensor);
  }
  queue.finish();
}

void find_tensors(Dict& dict, bool on_host, std::vector<Value*>& found) {
  for (auto& [key, value] : dict) find_tensors(value, on_host, found);
}

}  // namespace dictcomm::detail
