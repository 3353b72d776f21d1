// Loads and launches the library's own kernels, whose source is compiled here for the host.
#include <algorithm>
#include <cstring>
#include <map>
#include <span>
#include <string>

#include "tests/stand_in/driver.hpp"

namespace dictcomm::stand_in {
namespace {

struct Index {
  unsigned x;
};
// NOLINTNEXTLINE(readability-identifier-naming)
Index threadIdx, blockIdx, blockDim;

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

using dictcomm::stand_in::blockIdx, dictcomm::stand_in::threadIdx;

// NOLINTBEGIN(readability-identifier-naming, bugprone-suspicious-include)
#define __global__
#define __device__
#define __shared__ static
#define __syncthreads dictcomm::stand_in::barrier
#include "transports/cuda/cuda_kernels.cu"
// NOLINTEND(readability-identifier-naming, bugprone-suspicious-include)

namespace dictcomm::stand_in {
namespace {

using detail::Move, detail::Operand, detail::ReduceTask;

/// Notes what one block of a kernel may touch.
class Reach {
 public:
  Reach(int device, std::vector<Access>& accesses) : device_(device), accesses_(accesses) {}

  void add(const Move* moves) {
    const Move& move = *open(moves + blockIdx.x);
    const auto add_side = [&](const void* data, bool is_source) {
      const bool is_strided = move.layout != nullptr && (open(move.layout)->is_source != 0) == is_source;
      const std::size_t offset = is_strided || move.checksum != nullptr ? 0 : move.first * move.unit;
      add_bytes(data, offset, std::size_t{is_strided ? 1 : move.count} * move.unit, move.unit, is_source);
    };
    add_side(move.from, true);
    add_side(move.to, false);
    if (move.checksum != nullptr) open(move.checksum);
  }

  void add(const ReduceTask* tasks) {
    const ReduceTask& task = *open(tasks + blockIdx.x);
    const auto add_elements = [&](const void* data, DType dtype, bool is_wide, bool is_source) {
      const auto [size, alignment] =
          is_wide ? detail::with_wide_type(task.recipe.wide,
                                           []<class W>(W) {
                                             return std::pair{sizeof(W), alignof(W)};
                                           })
                  : std::pair{item_size(dtype), item_size(dtype) / (detail::is_complex(dtype) ? 2 : 1)};
      add_bytes(data, task.first * size, task.count * size, alignment, is_source);
    };
    for (const Operand& operand : std::span(open(task.operands, task.operand_count), task.operand_count))
      add_elements(operand.elements, task.recipe.input, operand.is_wide, true);
    if (task.output != nullptr) add_elements(task.output, task.recipe.output, task.stays_wide, false);
    if (task.gate != nullptr) add_elements(task.gate, task.recipe.input, false, true);
    if (task.checksum != nullptr) open(task.checksum);
    open(task.found, task.operand_count + 1);
  }

 private:
  static void check_alignment(const void* data, std::size_t alignment) {
    require(reinterpret_cast<std::uintptr_t>(data) % alignment == 0, "a kernel's access is misaligned");
  }

  /// For what must be read at once.
  template <class T>
  const T* open(const T* data, std::size_t count = 1) const {
    check_alignment(data, alignof(T));
    require(!is_out_of_reach(data), "a kernel relies on pinned memory that it cannot reach");
    open_memory(device_, data, count * sizeof(T));
    return data;
  }

  void add_bytes(const void* data, std::size_t offset, std::size_t size, std::size_t alignment, bool is_source) {
    check_alignment(data, alignment);
    accesses_.push_back({static_cast<const std::byte*>(data) + offset, size, is_source});
  }

  int device_;
  std::vector<Access>& accesses_;
};

/// A kernel with its argument. Both work on the current block.
struct Launch {
  std::function<void(Reach&)> reach;
  std::function<void()> run;
};
using Kernel = std::function<Launch(void** arguments)>;

template <class Task>
Kernel kernel_of(void (*function)(const Task*)) {
  return [function](void** arguments) {
    const Task* const tasks = *static_cast<const Task**>(arguments[0]);
    const auto run = [function, tasks] {
      const std::function<void()> body = [&] { function(tasks); };
      kernel_body = &body;
      threads_started = threads_at_barrier = 0;
      start_threads();
      kernel_body = nullptr;
    };
    return Launch{[tasks](Reach& reach) { reach.add(tasks); }, run};
  };
}

using Module = std::map<std::string, Kernel>;

/// Each device has its own, as a function belongs to a context.
Module& module_of(int device) {
#define KERNEL(name) \
  { #name, kernel_of(detail::name) }
  static auto* const modules = new std::vector<Module>(
      kDevices, {KERNEL(dictcomm_move), KERNEL(dictcomm_reduce_truth), KERNEL(dictcomm_reduce_i64),
                 KERNEL(dictcomm_reduce_i128), KERNEL(dictcomm_reduce_f32), KERNEL(dictcomm_reduce_f64),
                 KERNEL(dictcomm_reduce_c64), KERNEL(dictcomm_reduce_c128)});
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
    enqueue(stream, [=, launch = (*kernel)(arguments)] {
      blockDim.x = threads;
      std::vector<Access> accesses;
      Reach reach(device, accesses);
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) launch.reach(reach);
      const bool can_run = open_accesses(device, accesses);
      for (blockIdx.x = blocks; can_run && blockIdx.x-- > 0;)
        launch.run();  // backwards, as nothing may depend on their order
      for (const auto& [data, size, is_read] : accesses) {
        if (!is_read && is_out_of_reach(data)) std::memset(const_cast<std::byte*>(data), 0, size);
      }
      close_memory();
      return can_run;
    });
  });
}

}  // extern "C"
}  // namespace dictcomm::stand_in
