// Device and pinned memory, sharing it between processes, and copies.
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <random>
#include <set>
#include <span>
#include <utility>

#include "tests/stand_in/driver.hpp"

namespace dictcomm::stand_in {
namespace {

using Clock = std::chrono::steady_clock;
using Fault = LinkFault::Kind;

struct Block {
  enum class Kind { plain, pooled, imported, pinned, registered };

  Kind kind;
  std::byte* address;  ///< which, on a device, nobody can read
  std::size_t size;
  std::byte* bytes;  ///< the same pages, for copies
  int device;
  int segment = -1;  ///< System V's, which counts who maps it
  Mark allocated{};
  std::uint64_t id = 0;
  int openings = 1;  ///< of an imported one

  bool is_on_device() const { return kind < Kind::pinned; }
};
using Kind = Block::Kind;

struct Handle {
  pid_t process;
  int segment;
  int device;
  std::size_t size;
  ino_t space;  ///< in which the segment has that number
};

ino_t ipc_namespace() {
  struct stat space {};
  stat("/proc/self/ns/ipc", &space);
  return space.st_ino;
}

auto& blocks = *new std::map<const std::byte*, Block>;
auto& opened = *new std::set<const Block*>;

Block* around(const void* data) {
  const auto* byte = static_cast<const std::byte*>(data);
  auto after = blocks.upper_bound(byte);
  if (after == blocks.begin()) return nullptr;
  Block& block = (--after)->second;
  return byte < block.address + block.size ? &block : nullptr;
}

Block* around(CUdeviceptr address) { return around(reinterpret_cast<const void*>(address)); }

Block& starting_at(const void* data, std::initializer_list<Kind> kinds) {
  Block* const block = around(data);
  expect(block != nullptr && block->address == data && std::ranges::count(kinds, block->kind) != 0,
         CUDA_ERROR_INVALID_VALUE);
  return *block;
}

Block& add(Block block) {
  static std::uint64_t last_id = 0;
  block.id = ++last_id;
  return blocks.insert_or_assign(block.address, block).first->second;
}

/// Shows shared pages at a second address, which faults. Imported ones get pages of their own there, into which
/// kernels' reads are delivered.
Block& add_on_device(Kind kind, void* pages, std::size_t size, int device, int segment) {
  expect(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  void* const address = kind == Kind::imported ? mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                                               : mremap(pages, 0, size, MREMAP_MAYMOVE);
  require(address != MAP_FAILED && mprotect(address, size, PROT_NONE) == 0, "cannot map memory twice");
  (kind == Kind::imported ? driver().counts.mapped_bytes : driver().counts.device_bytes) += size;
  return add({kind, static_cast<std::byte*>(address), size, static_cast<std::byte*>(pages), device, segment});
}

void remove_from_device(const Block& block) {
  (block.kind == Kind::imported ? driver().counts.mapped_bytes : driver().counts.device_bytes) -= block.size;
  munmap(block.address, block.size);
  munmap(block.bytes, block.size);
  blocks.erase(blocks.find(block.address));
}

Block& allocate(Kind kind, std::size_t size) {
  const int device = current().device;
  expect(size != 0, CUDA_ERROR_INVALID_VALUE);
  forbid_during_capture();
  std::optional<int>& left = driver().settings.allocations_left;
  expect(left != 0, CUDA_ERROR_OUT_OF_MEMORY);
  if (left) --*left;
  ++driver().counts.allocations;
  const int segment = kind == Kind::plain ? shmget(IPC_PRIVATE, size, 0600) : -1;
  void* const pages = kind == Kind::plain
                          ? shmat(segment, nullptr, 0)
                          : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (segment >= 0) shmctl(segment, IPC_RMID, nullptr);
  Block& block = add_on_device(kind, pages, size, device, segment);
  std::memset(block.bytes, 0xcd, size);
  return block;
}

/// The block of bytes that work is about to use.
const Block& checked(const void* data, std::size_t size) {
  const Block* const block = around(data);
  require(block != nullptr, "work uses memory that is pageable, or has been freed");
  require(static_cast<const std::byte*>(data) + size <= block->address + block->size,
          "work runs past the end of its memory");
  require(is_reached(block->allocated), "work uses memory before its stream has allocated it");
  return *block;
}

std::byte* bytes_at(const void* data, std::size_t size) {
  const Block& block = checked(data, size);
  return block.bytes + (static_cast<const std::byte*>(data) - block.address);
}

Fault fault_of(int to, int from, std::size_t size) {
  const LinkFault& fault = driver().settings.fault;
  const bool applies = fault.from.value_or(from) == from && fault.to.value_or(to) == to;
  return applies && size > fault.above ? fault.kind : Fault::none;
}

void deliver(std::span<std::byte> to, const std::byte* from, Fault fault) {
  if (fault != Fault::stale) std::memcpy(to.data(), from, to.size());
  if (fault == Fault::zeros) std::ranges::fill(to, std::byte{0});
  if (fault == Fault::one_bit) to.back() ^= std::byte{0x80};
  if (fault == Fault::garbage) {
    std::ranges::generate(to, [noise = std::minstd_rand()]() mutable { return static_cast<std::byte>(noise() >> 8); });
  }
}

void copy(void* to, const void* from, std::size_t size, CUstream stream) {
  ++driver().counts.copies;
  const Block* const target = around(to);
  const Block* const source = around(from);
  if (target == nullptr || source == nullptr) {
    wait_for_stream(stream);
    std::memcpy(target != nullptr ? bytes_at(to, size) : to, source != nullptr ? bytes_at(from, size) : from, size);
    return;
  }
  const bool is_ipc = target->kind == Kind::imported || source->kind == Kind::imported;
  const Fault fault =
      is_ipc && !driver().settings.fault.spares_copies ? fault_of(target->device, source->device, size) : Fault::none;
  driver().counts.ipc_bytes += is_ipc ? size : 0;
  driver().counts.spoiled_copies += fault != Fault::none ? 1 : 0;
  const double speed = is_ipc                                             ? driver().settings.peer_link_speed
                       : target->is_on_device() != source->is_on_device() ? driver().settings.host_link_speed
                                                                          : 0;
  const std::chrono::duration<double> time((speed != 0 ? static_cast<double>(size) / speed : 0) +
                                           (is_ipc ? driver().settings.peer_link_latency : 0));
  enqueue(stream, [=, start = std::optional<Clock::time_point>()]() mutable {
    if (!start) start = Clock::now();
    if (Clock::now() - *start < time || (fault == Fault::nothing && driver().settings.fault.kind == fault))
      return false;
    deliver({bytes_at(to, size), size}, bytes_at(from, size), fault);
    return true;
  });
}

void describe(const Block* block, CUpointer_attribute attribute, void* value) {
  const auto put = [value](auto given) { std::memcpy(value, &given, sizeof given); };
  const bool is_known = block != nullptr;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return put(!is_known ? 0U : unsigned{block->is_on_device() ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST});
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return put(reinterpret_cast<std::uintptr_t>(
          is_known && block->kind != Kind::pooled ? &driver().contexts[block->device] : nullptr));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put(is_known ? block->device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return put(is_known ? block->id : 0);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return put(int{is_known && block->kind == Kind::plain});
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return put(0);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return put(std::uint64_t{0});
    default:
      require(false, "a pointer's attribute is unknown here");
  }
}

}  // namespace

void open_memory(int device, const void* data, std::size_t size) {
  const Block& block = checked(data, size);
  if (!block.is_on_device()) return;
  require(block.device == device || block.kind == Kind::imported, "a kernel uses another device's memory");
  if (opened.insert(&block).second) mprotect(block.address, block.size, PROT_READ | PROT_WRITE);
}

bool open_accesses(int device, std::span<const Access> accesses) {
  std::map<const Block*, std::size_t> remote_bytes;
  for (const Access& access : accesses) {
    open_memory(device, access.data, access.size);
    const Block* const block = around(access.data);
    if (block->kind != Kind::imported) continue;
    require(access.is_read, "a kernel writes to another process's memory");
    remote_bytes[block] += access.size;
  }
  int& spared = driver().settings.fault.spared_launches;
  const bool is_spared = !remote_bytes.empty() && spared > 0;
  if (is_spared) --spared;
  const auto fault = [&](const Block* block) {
    return is_spared ? Fault::none : fault_of(device, block->device, remote_bytes.at(block));
  };
  if (std::ranges::any_of(remote_bytes, [&](const auto& each) { return fault(each.first) == Fault::nothing; }))
    return false;
  for (const auto& [block, size] : remote_bytes) {
    driver().counts.ipc_bytes += size;
    driver().counts.spoiled_copies += fault(block) != Fault::none ? 1 : 0;
  }
  for (const auto& [data, size, is_read] : accesses) {
    if (const Block* const block = around(data); block->kind == Kind::imported)
      deliver({const_cast<std::byte*>(data), size}, bytes_at(data, size), fault(block));
  }
  return true;
}

bool is_out_of_reach(const void* data) {
  return !driver().settings.kernels_reach_pinned && !checked(data, 0).is_on_device();
}

void close_memory() {
  for (const Block* block : std::exchange(opened, {})) mprotect(block->address, block->size, PROT_NONE);
}

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
  return call([=] { *address = reinterpret_cast<CUdeviceptr>(allocate(Kind::plain, size).address); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call([=] {
    wait_for_device();
    const Block& block = starting_at(reinterpret_cast<void*>(address), {Kind::plain, Kind::pooled});
    shmid_ds segment{};
    require(block.segment < 0 || (shmctl(block.segment, IPC_STAT, &segment) == 0 && segment.shm_nattch == 2),
            "memory is freed while another process maps it");
    remove_from_device(block);
  });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  int supported = 0;
  cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, properties->location.id);
  return call([=] {
    expect(supported != 0, CUDA_ERROR_NOT_SUPPORTED);
    expect(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
               properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
           CUDA_ERROR_INVALID_VALUE);
    *pool = reinterpret_cast<CUmemoryPool>(&driver().contexts[properties->location.id]);
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, std::size_t size, CUmemoryPool pool, CUstream stream) {
  return call([=] {
    expect(pool == reinterpret_cast<CUmemoryPool>(&current()), CUDA_ERROR_INVALID_VALUE);
    Block& block = allocate(Kind::pooled, size);
    block.allocated = enqueue(stream, [] { return true; });
    *address = reinterpret_cast<CUdeviceptr>(block.address);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return call([=] {
    const Block* const block = &starting_at(reinterpret_cast<void*>(address), {Kind::pooled});
    if (lane_of(stream)->work.empty()) return remove_from_device(*block);
    enqueue(stream, [block] {
      remove_from_device(*block);
      return true;
    });
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, std::size_t /*keep*/) {
  return call([=] { expect(pool == reinterpret_cast<CUmemoryPool>(&current()), CUDA_ERROR_INVALID_VALUE); });
}

CUresult cuMemHostAlloc(void** data, std::size_t size, unsigned /*flags*/) {
  return call([=] {
    const int device = current().device;
    forbid_during_capture();
    ++driver().counts.allocations;
    *data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    expect(*data != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    auto* const bytes = static_cast<std::byte*>(std::memset(*data, 0xdc, size));
    add({Kind::pinned, bytes, size, bytes, device});
  });
}

CUresult cuMemFreeHost(void* data) {
  return call([=] {
    wait_for_device();
    munmap(data, starting_at(data, {Kind::pinned}).size);
    blocks.erase(static_cast<std::byte*>(data));
  });
}

CUresult cuMemHostRegister(void* data, std::size_t size, unsigned /*flags*/) {
  return call([=] {
    auto* const bytes = static_cast<std::byte*>(data);
    forbid_during_capture();
    expect(driver().settings.can_register, CUDA_ERROR_NOT_SUPPORTED);
    const auto next = blocks.lower_bound(bytes);
    expect(around(data) == nullptr && (next == blocks.end() || next->first >= bytes + size),
           CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    add({Kind::registered, bytes, size, bytes, current().device});
  });
}

CUresult cuMemHostUnregister(void* data) {
  return call([=] {
    wait_for_device();
    const Block& block = starting_at(data, {Kind::registered});
    std::byte* const page = block.address - reinterpret_cast<std::uintptr_t>(data) % getpagesize();
    require(msync(page, 1, MS_ASYNC) == 0, "memory was unmapped while it was pinned");
    blocks.erase(static_cast<std::byte*>(data));
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr address) {
  return call([=] {
    const Block* const block = around(address);
    expect(block != nullptr && block->kind == Kind::plain, CUDA_ERROR_INVALID_VALUE);
    const Handle handle{getpid(), block->segment, block->device, block->size, ipc_namespace()};
    std::memcpy(out, &handle, sizeof handle);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle given, unsigned /*flags*/) {
  return call([&] {
    Handle handle{};
    std::memcpy(&handle, &given, sizeof handle);
    const int device = current().device;
    forbid_during_capture();
    expect(handle.space == ipc_namespace(), CUDA_ERROR_INVALID_VALUE);
    expect(handle.process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    expect(device == handle.device || (device != kDeviceWithoutPeers && handle.device != kDeviceWithoutPeers),
           CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    for (auto& [start, block] : blocks) {
      if (block.kind != Kind::imported || block.segment != handle.segment) continue;
      ++block.openings;
      *address = reinterpret_cast<CUdeviceptr>(start);
      return;
    }
    *address = reinterpret_cast<CUdeviceptr>(
        add_on_device(Kind::imported, shmat(handle.segment, nullptr, 0), handle.size, handle.device, handle.segment)
            .address);
    ++driver().counts.mappings;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return call([=] {
    wait_for_device();
    Block& block = starting_at(reinterpret_cast<void*>(address), {Kind::imported});
    if (--block.openings == 0) remove_from_device(block);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* first, std::size_t* size, CUdeviceptr address) {
  return call([=] {
    current();
    const Block* const block = around(address);
    expect(block != nullptr, CUDA_ERROR_NOT_FOUND);
    if (first != nullptr) *first = reinterpret_cast<CUdeviceptr>(block->address);
    if (size != nullptr) *size = block->size;
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call([=] {
    expect(around(address) != nullptr, CUDA_ERROR_INVALID_VALUE);
    describe(around(address), attribute, value);
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
  return call([=] {
    for (unsigned i = 0; i < count; ++i) describe(around(address), attributes[i], values[i]);
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return call([=] { copy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size, stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return cuMemcpyAsync(to, from, size, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, std::size_t size, CUstream stream) {
  return call([=] {
    enqueue(stream, [=] {
      std::memset(bytes_at(reinterpret_cast<void*>(address), size), value, size);
      return true;
    });
  });
}

}  // extern "C"
}  // namespace dictcomm::stand_in
