#include "bench/gpu/nccl.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <nccl.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <future>
#include <thread>

namespace dictcomm::bench {
namespace {

constexpr std::chrono::seconds kStartLimit(25);
bool stalled = false;

void* load_library() {
  const char* chosen = std::getenv("DICTCOMM_NCCL_LIBRARY");
  void* library = dlopen(chosen != nullptr && *chosen != '\0' ? chosen : "libnccl.so.2", RTLD_NOW);
  if (library == nullptr) throw Unavailable(fmt::format("{}; set DICTCOMM_NCCL_LIBRARY to NCCL's path", dlerror()));
  return library;
}

// What the user has set stays.
void set_defaults(const Rig& rig) {
  if (!rig.one_host) return;
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  if (!rig.shares_gpu) return;
  // NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
  setenv("NCCL_HOSTID", fmt::format("dictcomm-rank-{}", rig.rank).c_str(), 0);
  setenv("NCCL_NET", "Socket", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
  setenv("NCCL_RAS_ENABLE", "0", 0);
}

template <class Step>
void on_all_ranks(Communicator& comm, Step step) {
  std::string complaint;
  try {
    step();
  } catch (const std::exception& error) {
    complaint = error.what();
  }
  complaint = first_complaint(comm, complaint);
  if (!complaint.empty()) throw Unavailable(complaint);
}

}  // namespace

struct Nccl::State {
  template <class Function>
  Function* find(const char* name) const {
    void* symbol = dlsym(library, name);
    if (symbol == nullptr) throw Unavailable(fmt::format("the library that was loaded as NCCL has no {}", name));
    return reinterpret_cast<Function*>(symbol);
  }

  void check(ncclResult_t status, const char* what) const {
    if (status != ncclSuccess)
      throw std::runtime_error(fmt::format("{}: {}; NCCL_DEBUG=WARN says more", what, error_text(status)));
  }

  /// NCCL connects lazily, so this makes one call of each kind too.
  void start(int device, int rank, int size, const ncclUniqueId& id) {
    constexpr std::size_t kBytes = 1024;
    bench::check(cudaSetDevice(device), "cudaSetDevice");
    const Buffer buffer = device_buffer(kBytes * size);
    std::byte* data = buffer.get();
    bench::check(cudaMemsetAsync(data, 0, kBytes * size, stream), "cudaMemsetAsync");
    check(init_rank(&comm, size, id, rank), "ncclCommInitRank");
    check(all_reduce(data, data, kBytes, ncclUint8, ncclSum, comm, stream), "ncclAllReduce");
    check(all_gather(data + kBytes * rank, data, kBytes, ncclUint8, comm, stream), "ncclAllGather");
    bench::check(cudaStreamSynchronize(stream), "NCCL's first calls");
  }

  void* library = load_library();
  decltype(ncclGetVersion)* get_version = find<decltype(ncclGetVersion)>("ncclGetVersion");
  decltype(ncclGetErrorString)* error_text = find<decltype(ncclGetErrorString)>("ncclGetErrorString");
  decltype(ncclGetUniqueId)* get_id = find<decltype(ncclGetUniqueId)>("ncclGetUniqueId");
  decltype(ncclCommInitRank)* init_rank = find<decltype(ncclCommInitRank)>("ncclCommInitRank");
  decltype(ncclCommDestroy)* destroy = find<decltype(ncclCommDestroy)>("ncclCommDestroy");
  decltype(ncclAllReduce)* all_reduce = find<decltype(ncclAllReduce)>("ncclAllReduce");
  decltype(ncclAllGather)* all_gather = find<decltype(ncclAllGather)>("ncclAllGather");
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
};

Nccl::Nccl(const Rig& rig, Communicator& comm) {
  set_defaults(rig);
  ncclUniqueId id{};
  on_all_ranks(comm, [&] {
    state_ = std::make_shared<State>();
    state_->stream = rig.stream;
    if (rig.rank == 0) state_->check(state_->get_id(&id), "ncclGetUniqueId");
  });
  std::memcpy(id.internal, share_text(comm, {id.internal, sizeof id.internal})[0].data(), sizeof id.internal);

  // Nothing can interrupt NCCL while it starts, so that happens on a thread that can be left behind.
  on_all_ranks(comm, [&] {
    std::packaged_task<void()> task([state = state_, device = rig.device, rank = rig.rank, size = rig.size, id] {
      state->start(device, rank, size, id);
    });
    std::future<void> started = task.get_future();
    std::thread(std::move(task)).detach();
    stalled = started.wait_for(kStartLimit) != std::future_status::ready;
    if (stalled) throw Unavailable(fmt::format("NCCL did not start within {} s", kStartLimit.count()));
    started.get();
  });
}

std::string Nccl::version() const {
  int number = 0;
  state_->check(state_->get_version(&number), "ncclGetVersion");
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

void Nccl::all_reduce(std::byte* data, std::size_t bytes, DType dtype) const {
  const ncclDataType_t type = dtype == DType::f64 ? ncclFloat64 : ncclFloat32;
  state_->check(state_->all_reduce(data, data, bytes / item_size(dtype), type, ncclSum, state_->comm, state_->stream),
                "ncclAllReduce");
}

void Nccl::all_gather(const std::byte* mine, std::byte* all, std::size_t bytes) const {
  state_->check(state_->all_gather(mine, all, bytes, ncclUint8, state_->comm, state_->stream), "ncclAllGather");
}

void Nccl::close() { state_->check(state_->destroy(state_->comm), "ncclCommDestroy"); }

bool Nccl::has_stalled() { return stalled; }

}  // namespace dictcomm::bench
