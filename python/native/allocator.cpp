#include "python/native/allocator.hpp"

#include <mutex>
#include <stdexcept>
#include <utility>
#include <vector>

#include "python/native/arrays.hpp"
#include "python/native/session.hpp"

namespace dictcomm::python {
namespace {

/// Blocks are let go of on any thread, so they wait here for one that has the GIL.
struct Returns {
  std::mutex mutex;
  std::vector<void*> blocks;
};

Returns& returns() {
  static auto* const waiting = new Returns;
  return *waiting;
}

int hand_in_returns(void* /*unused*/) {
  std::unique_lock lock(returns().mutex);
  const std::vector<void*> blocks = std::exchange(returns().blocks, {});
  lock.unlock();
  for (void* block : blocks) {
    try {
      torch_cuda().attr("caching_allocator_delete")(take(PyLong_FromVoidPtr(block)));
    } catch (nb::python_error& error) {
      postpone(error);
    }
  }
  return 0;
}

void give_back(void* block) {
  const std::lock_guard lock(returns().mutex);
  returns().blocks.push_back(block);
  if (returns().blocks.size() == 1 && nb::is_alive()) Py_AddPendingCall(hand_in_returns, nullptr);
}

std::shared_ptr<void> allocate(std::size_t bytes, Device device, Stream stream) {
  const nb::gil_scoped_acquire gil;
  try {
    const nb::object cuda = torch_cuda();
    if (cuda.is_none() || !cuda.attr("is_available")().is(Py_True)) return nullptr;
    hand_in_returns(nullptr);
    cuda.attr("init")();
    const nb::object address =
        cuda.attr("caching_allocator_alloc")(bytes, device.index(), take(PyLong_FromVoidPtr(stream.handle)));
    return {PyLong_AsVoidPtr(address.ptr()), give_back};
  } catch (nb::python_error& error) {
    if (error.matches(PyExc_Exception)) throw std::runtime_error(message_of(error));
    keep_interruption();
    return nullptr;
  }
}

}  // namespace

DeviceAllocator torch_allocator(Stream stream) {
  return [stream](std::size_t bytes, Device device, Stream used) {
    return used.handle == stream.handle ? allocate(bytes, device, stream) : nullptr;
  };
}

}  // namespace dictcomm::python
