#include "runtime/device/tensor_moves.hpp"

#include "base/buffer_pool.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

static_assert(Reservation::kAlignment == kAlignment);

// Up to here a kernel reads or writes pinned memory itself, which takes no device memory and no further copy.
constexpr std::size_t kLargestThroughPinned = 1 << 20;

std::size_t padded_size(const Tensor& tensor) { return round_up(tensor.byte_size(), kAlignment); }

std::vector<Tensor> views_of(const Buffer& packed, TensorList tensors, Device device) {
  std::vector<Tensor> views;
  views.reserve(tensors.size());
  std::byte* next = packed.get();
  for (const Tensor* tensor : tensors) {
    views.push_back(Tensor::view(next, tensor->dtype(), tensor->shape(), {}, device, packed));
    next += padded_size(*tensor);
  }
  return views;
}

void find_tensors(Value& value, bool on_host, std::vector<Value*>& found) {
  check_stack();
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
  if (tensors.empty()) return {};
  const std::size_t size = packed_size(tensors);
  const Buffer buffer = to.is_host() ? allocate_buffer(size) : queue.result(size);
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
  } else if (size <= kLargestThroughPinned) {
    const Memory packed = queue.gpu().pinned(size);
    pack_on_device(queue, tensors, queue.for_kernel(queue.keep(packed), size, true));
    queue.finish();
    std::copy_n(packed.get(), size, buffer.get());
  } else {
    std::byte* packed = queue.keep(queue.scratch(size));
    pack_on_device(queue, tensors, packed);
    queue.download(packed, buffer.get(), size);
  }
  queue.finish();
  return views_of(buffer, tensors, to);
}

std::vector<Tensor> contiguous_on_device(Queue& queue, TensorList tensors) {
  std::vector<const Tensor*> strided;
  std::ranges::copy_if(tensors, std::back_inserter(strided),
                       [](const Tensor* tensor) { return !tensor->is_contiguous(); });
  std::vector<Tensor> copies;
  if (!strided.empty()) {
    const Memory packed = queue.scratch(packed_size(strided));
    pack_on_device(queue, strided, queue.keep(packed));
    queue.flush();
    copies = views_of(packed, strided, queue.gpu().device());
  }
  std::vector<Tensor> all;
  all.reserve(tensors.size());
  auto copy = copies.begin();
  for (const Tensor* tensor : tensors) all.push_back(tensor->is_contiguous() ? *tensor : *copy++);
  return all;
}

std::vector<bool> finite_on_device(Queue& queue, TensorList tensors) {
  const std::vector<Tensor> contiguous = contiguous_on_device(queue, tensors);
  std::vector<Queue::Reduction> scans;
  scans.reserve(contiguous.size());
  for (const Tensor& tensor : contiguous) {
    scans.push_back({{.recipe = recipe_for(tensor.dtype(), Op::sum, false, false)},
                     tensor.numel(),
                     {{.elements = data_of(tensor)}}});
  }
  const Memory flags = queue.reduce(scans);
  queue.finish();
  std::vector<bool> finite;
  finite.reserve(scans.size());
  for (const Queue::Reduction& scan : scans) finite.push_back(scan.count == 0 || scan.found[0] == 0);
  return finite;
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
  const bool is_small = write_back_room(size) == 0;
  const Buffer host = is_small ? queue.pinned(size) : allocate_buffer(size);
  std::byte* packed = queue.keep(is_small ? host : queue.scratch(size));
  std::size_t at = 0;
  for (const auto& [elements, tensor] : results) {
    std::copy_n(elements, tensor->byte_size(), host.get() + at);
    at += padded_size(*tensor);
  }
  if (is_small) {
    packed = queue.for_kernel(packed, size, false);
  } else {
    queue.upload(host.get(), packed, size);
  }
  at = 0;
  for (const auto& [elements, tensor] : results) {
    queue.unpack(packed + at, strided(*tensor));
    at += padded_size(*tensor);
  }
  queue.finish();
}

std::size_t write_back_room(std::size_t size) { return size > kLargestThroughPinned ? size : 0; }

Tensor readable(const Tensor& tensor, Stream stream) {
  return tensor.device().is_host() ? readable(tensor) : tensor.to(Device(), stream);
}

void find_tensors(Dict& dict, bool on_host, std::vector<Value*>& found) {
  for (auto& [key, value] : dict) find_tensors(value, on_host, found);
}

}  // namespace dictcomm::detail
