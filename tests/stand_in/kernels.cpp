// Loads and launches the library's own kernels, whose source is compiled here for the host.
#include <algorithm>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <tuple>

#include "tests/stand_in/driver.hpp"

namespace dictcomm::stand_in {
namespace {

struct Index {
  unsigned x;
};
// NOLINTNEXTLINE(readability-identifier-naming)
Index threadIdx, blockIdx, blockDim, gridDim;

const std::function<void()>* kernel_body = nullptr;
unsigned threads_started = 0;
unsigned threads_at_barrier = 0;

void start_threads() {
  while (threads_started < blockDim.x) {
    threadIdx.x = threads_started++;
    (*kernel_body)();
  }
}

/// A thread at the barrier runs the later ones from there, and so goes on only after all have reached it.
void barrier() {
  const Index self = threadIdx;
  require(threads_at_barrier++ == self.x, "a kernel may have one barrier, which all its threads reach");
  start_threads();
  threadIdx = self;
}

}  // namespace
}  // namespace dictcomm::stand_in

using dictcomm::stand_in::blockIdx, dictcomm::stand_in::gridDim, dictcomm::stand_in::threadIdx;

// NOLINTBEGIN(readability-identifier-naming, bugprone-suspicious-include)
#define __global__
#define __shared__ static
#define __syncthreads dictcomm::stand_in::barrier
#include "transports/cuda/cuda_kernels.cu"
// NOLINTEND(readability-identifier-naming, bugprone-suspicious-include)

namespace dictcomm::stand_in {
namespace {

using detail::Move, detail::Operand, detail::ReduceTask, detail::Words;

int running_device = 0;

void open_bytes(const void* data, std::size_t offset, std::size_t size, std::size_t alignment) {
  require(reinterpret_cast<std::uintptr_t>(data) % alignment == 0, "a kernel's access is misaligned");
  open_memory(running_device, static_cast<const std::byte*>(data) + offset, size);
}

template <class T>
const T* open(const T* data, std::size_t count = 1) {
  open_bytes(data, 0, count * sizeof(T), alignof(T));
  return data;
}

// These open what one block of a kernel may touch.

void open_for(const Move* moves) {
  const Move& move = *open(moves + blockIdx.x);
  const auto open_side = [&move](const void* data, bool is_source) {
    const bool is_strided = move.layout != nullptr && (open(move.layout)->is_source != 0) == is_source;
    open_bytes(data, is_strided ? 0 : move.first * move.unit, (is_strided ? 1 : move.count) * move.unit, move.unit);
  };
  open_side(move.from, true);
  open_side(move.to, false);
}

void open_for(const ReduceTask* tasks) {
  const ReduceTask& task = *open(tasks + blockIdx.x);
  const auto open_elements = [&task](const void* data, DType dtype) {
    const std::size_t size = item_size(dtype);
    open_bytes(data, task.first * size, task.count * size, detail::is_complex(dtype) ? size / 2 : size);
  };
  for (const Operand& operand : std::span(open(task.operands, task.operand_count), task.operand_count))
    open_elements(operand.elements, task.recipe.input);
  if (task.output != nullptr) open_elements(task.output, task.recipe.output);
  open(task.found, task.operand_count + 1);
}

void open_for(const Words* from, Words* to, std::uint64_t count, std::uint64_t* sums) {
  open(from, count);
  open(to, count);
  open(sums + blockIdx.x);
}

/// Takes a launch's arguments, and gives what runs its current block.
using Kernel = std::function<std::function<void()>(void** arguments)>;

template <class... Parameters>
Kernel kernel_of(void (*function)(Parameters...)) {
  return [function](void** next) -> std::function<void()> {
    const auto take = [&next] { return *next++; };
    const std::tuple<Parameters...> arguments{*static_cast<Parameters*>(take())...};
    return [function, arguments] {
      std::apply([](auto... all) { open_for(all...); }, arguments);
      const std::function<void()> body = [&] { std::apply(function, arguments); };
      kernel_body = &body;
      threads_started = threads_at_barrier = 0;
      start_threads();
      kernel_body = nullptr;
    };
  };
}

using Module = std::map<std::string, Kernel>;

/// Each device has its own, as a function belongs to a context.
Module& module_of(int device) {
#define KERNEL(name) \
  { #name, kernel_of(detail::name) }
  static auto* const modules = new std::vector<Module>(
      kDevices, {KERNEL(dictcomm_move), KERNEL(dictcomm_summed_copy), KERNEL(dictcomm_reduce_truth),
                 KERNEL(dictcomm_reduce_i64), KERNEL(dictcomm_reduce_i128), KERNEL(dictcomm_reduce_f32),
                 KERNEL(dictcomm_reduce_f64), KERNEL(dictcomm_reduce_c64), KERNEL(dictcomm_reduce_c128)});
  return modules->at(device);
}

template <class T>
T read(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

/// Whether nvcc's fat binary has machine code for the device, or else PTX that the driver may compile for it.
bool can_run(const std::byte* image) {
  constexpr std::uint32_t kMagic = 0xba55ed50;
  constexpr std::uint16_t kPtx = 1;
  expect(read<std::uint32_t>(image) == kMagic, CUDA_ERROR_INVALID_IMAGE);
  const bool may_compile = std::getenv("CUDA_DISABLE_PTX_JIT") == nullptr;
  const std::byte* entry = image + read<std::uint16_t>(image + 6);
  for (const std::byte* const end = entry + read<std::uint64_t>(image + 8); entry < end;
       entry += read<std::uint32_t>(entry + 4) + read<std::uint64_t>(entry + 8)) {
    const int built = read<int>(entry + 28);
    const int wanted = driver().architecture;
    if (built <= wanted && (read<std::uint16_t>(entry) == kPtx ? may_compile : built / 10 == wanted / 10)) return true;
  }
  return false;
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call([=] {
    expect(can_run(static_cast<const std::byte*>(image)), CUDA_ERROR_NO_BINARY_FOR_GPU);
    wait_for_device();
    *module = reinterpret_cast<CUmodule>(&module_of(current().device));
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return call([=] {
    Module& kernels = *reinterpret_cast<Module*>(module);
    expect(kernels.contains(name), CUDA_ERROR_NOT_FOUND);
    wait_for_device();  // this is where a lazy driver loads it
    *function = reinterpret_cast<CUfunction>(&kernels.at(name));
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned /*shared_bytes*/, CUstream stream,
                        void** arguments, void** /*extra*/) {
  return call([=] {
    const int device = current().device;
    const auto* const kernel = reinterpret_cast<const Kernel*>(function);
    expect(std::ranges::any_of(module_of(device), [kernel](const auto& entry) { return &entry.second == kernel; }),
           CUDA_ERROR_INVALID_HANDLE);
    expect(blocks != 0 && threads != 0 && threads <= 1024, CUDA_ERROR_INVALID_VALUE);
    require(grid_y * grid_z * block_y * block_z == 1, "a launch may have one dimension");
    ++driver().counts.launches;
    enqueue(stream, [=, run_block = (*kernel)(arguments)] {
      running_device = device;
      gridDim.x = blocks;
      blockDim.x = threads;
      for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block();  // backwards, as nothing may depend on their order
      close_memory();
      return true;
    });
  });
}

}  // extern "C"
}  // namespace dictcomm::stand_in
