#include "runtime/collectives/parts.hpp"

#include <algorithm>

#include "runtime/device/tensor_moves.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 62;  // so that three can be added
constexpr std::uint64_t PartSizes::*kFields[] = {
    &PartSizes::frame_bytes,    &PartSizes::rendezvous_bytes, &PartSizes::host_bytes,          &PartSizes::device_bytes,
    &PartSizes::device_tensors, &PartSizes::entries,          &PartSizes::largest_device_bytes};

}  // namespace

std::uint64_t PartSizes::bytes() const { return frame_bytes + host_bytes + device_bytes; }

void PartSizes::add(const PartSizes& other) {
  const std::uint64_t largest = std::max(largest_device_bytes, other.largest_device_bytes);
  for (const auto field : kFields) this->*field = std::min(this->*field + other.*field, kMostBytes);
  largest_device_bytes = largest;
}

void PartSizes::write(ByteWriter& out) const {
  std::byte* next = out.extend(std::size(kFields) * kLongestCount);
  for (const auto field : kFields) next = write_count(next, this->*field);
  out.end_at(next);
}

PartSizes PartSizes::read(ByteReader& reader) {
  PartSizes sizes;
  for (const auto field : kFields) {
    sizes.*field = reader.get_count();
    if (sizes.*field > kMostBytes) throw_corrupt("a rank announced impossible sizes");
  }
  return sizes;
}

void OutgoingPart::plan(const Dict& dict, const WriteOptions& options, std::size_t eager_bytes, Devices& devices) {
  writer.plan(dict, options);
  host_tensors.clear();
  device_tensors.clear();
  for (const Tensor* tensor : writer.detached()) {
    if (!tensor->device().is_host()) devices.bind(tensor->device());
    (tensor->device().is_host() ? host_tensors : device_tensors).push_back(tensor);
  }
  const std::size_t device_bytes = packed_size(device_tensors);
  sizes = {.frame_bytes = writer.size(),
           .rendezvous_bytes = writer.size() <= eager_bytes ? 0 : writer.size(),
           .host_bytes = writer.detached_bytes() - device_bytes,
           .device_bytes = device_bytes,
           .largest_device_bytes = device_bytes,
           .device_tensors = device_tensors.size(),
           .entries = writer.entries()};
}

ByteView OutgoingPart::write_eager_frame(ByteWriter& out) const {
  if (sizes.rendezvous_bytes != 0) return {};
  std::byte* const place = out.extend(writer.size());
  writer.write(place);
  return {place, writer.size()};
}

void OutgoingPart::list_blocks(bool of_frame) {
  blocks.clear();
  if (of_frame) {
    if (frame) blocks.push_back({{frame.get(), sizes.frame_bytes}, nullptr});
    return;
  }
  for (const Tensor* tensor : host_tensors) blocks.push_back({{data_of(*tensor), tensor->byte_size()}, nullptr});
}

void IncomingPart::announce(const PartSizes& announced, ByteReader& reader) {
  sizes = announced;
  if (sizes.frame_bytes == 0 || (sizes.rendezvous_bytes != 0 && sizes.rendezvous_bytes != sizes.frame_bytes))
    throw_corrupt("a rank announced impossible sizes");
  if (sizes.rendezvous_bytes == 0) frame = reader.take(sizes.frame_bytes);
}

void IncomingPart::keep_frame() {
  if (frame.empty() || buffer) return;
  buffer = allocate_buffer(frame.size());
  std::ranges::copy(frame, buffer.get());
  frame = {buffer.get(), frame.size()};
}

Dict IncomingPart::read(ReadOptions options, Devices& devices) {
  options.owner = buffer;
  if (sizes.host_bytes == 0 && sizes.device_tensors == 0) return read_frame(frame, options);

  Gpu* const gpu = sizes.device_tensors != 0 ? devices.gpu() : nullptr;
  std::uint64_t host_left = sizes.host_bytes;
  std::uint64_t device_left = sizes.device_bytes;
  options.make_detached = [&](DType dtype, const Shape& shape, Storage storage) {
    const std::size_t size = element_count(shape).value_or(0) * item_size(dtype);
    const bool on_device = storage == Storage::detached_device;
    std::uint64_t& left = on_device ? device_left : host_left;
    if (round_up(size, kAlignment) > left || (on_device ? !packed : size == 0))
      throw_corrupt("a frame's tensors are not those announced");
    const std::size_t offset = sizes.device_bytes - device_left;
    left -= round_up(size, kAlignment);
    if (on_device)
      return Tensor::view(packed.get() + offset, dtype, shape, {}, gpu != nullptr ? gpu->device() : Device(), packed);
    const Buffer memory = allocate_buffer(size);
    blocks.push_back({{memory.get(), size}, memory});
    return Tensor::view(memory.get(), dtype, shape, {}, {}, memory);
  };
  return read_frame(frame, options);
}

}  // namespace dictcomm::detail
