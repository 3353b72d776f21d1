// Starting, devices and contexts.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <string_view>

#include "tests/stand_in/driver.hpp"

namespace dictcomm::stand_in {
namespace {

constexpr int kFirstWithContextEvents = 12050;

/// With no destructor, as UCX calls in after those of the main thread have run.
class Stack {
 public:
  bool empty() const { return size_ == 0; }
  Context* back() const { return contexts_.at(size_ - 1); }
  void push_back(Context* context) { contexts_.at(size_++) = context; }
  void pop_back() { --size_; }

 private:
  std::array<Context*, 64> contexts_{};
  std::size_t size_ = 0;
};
thread_local Stack stack;

std::string variable(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? text : "";
}

/// For programs that know nothing of Control.
void read_variables(Driver& state) {
  if (const std::string version = variable("STAND_IN_DRIVER"); !version.empty()) state.version = std::stoi(version);
  if (const std::string sm = variable("STAND_IN_SM"); !sm.empty()) state.architecture = std::stoi(sm);
  const std::string link = variable("STAND_IN_LINK");
  if (link == "zeros") state.settings.fault = {.kind = LinkFault::Kind::zeros, .from = 1, .to = 0};
  // The probe's messages are smaller.
  if (link == "late") state.settings.fault = {.kind = LinkFault::Kind::one_bit, .from = 1, .to = 0, .above = 8 << 20};
}

CUresult guarded(const std::function<void()>& body) {
  const std::lock_guard lock(driver().mutex);
  try {
    body();
  } catch (const CUresult& status) {
    return status;
  }
  return CUDA_SUCCESS;
}

Context& context_of(CUdevice device) {
  expect(device >= 0 && device < driver().settings.devices, CUDA_ERROR_INVALID_DEVICE);
  return driver().contexts[device];
}

Context& context_of(CUcontext handle) {
  const auto found = std::ranges::find(driver().contexts, handle, [](Context& context) {
    return context.retains > 0 ? reinterpret_cast<CUcontext>(&context) : nullptr;
  });
  expect(handle != nullptr && found != driver().contexts.end(), CUDA_ERROR_INVALID_CONTEXT);
  return *found;
}

int attribute_of(CUdevice_attribute attribute, int device) {
  const std::map<CUdevice_attribute, int> attributes{
      {CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, 0xe0 + device},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, driver().architecture / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, driver().architecture % 10},
      // One old driver stands for both lacks.
      {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, driver().version >= kFirstWithContextEvents}};
  return attributes.contains(attribute) ? attributes.at(attribute) : 0;
}

}  // namespace

Driver& driver() {
  static Driver* const state = [] {  // never destroyed, as UCX calls in from its own destructors
    auto* made = new Driver;
    read_variables(*made);
    return made;
  }();
  return *state;
}

void expect(bool holds, CUresult status) {
  if (!holds) throw status;  // NOLINT(misc-throw-by-value-catch-by-reference)
}

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "CUDA stand-in: %s\n", what);
  std::abort();
}

CUresult call(const std::function<void()>& body) {
  return guarded([&body] {
    expect(driver().counts.inits != 0, CUDA_ERROR_NOT_INITIALIZED);
    body();
  });
}

Context& current() {
  expect(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
  expect(stack.back()->retains > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  ++driver().counts.calls[stack.back()->device];
  return *stack.back();
}

extern "C" {

extern const Control dictcomm_stand_in;
const Control dictcomm_stand_in{[] {
                                  const std::lock_guard lock(driver().mutex);
                                  return driver().counts;
                                },
                                [] {
                                  const std::lock_guard lock(driver().mutex);
                                  return driver().settings;
                                },
                                [](const Settings& settings) { guarded([&] { driver().settings = settings; }); }};

CUresult cuInit(unsigned /*flags*/) {
  return guarded([] { ++driver().counts.inits; });
}

CUresult cuDriverGetVersion(int* version) {
  return guarded([=] { *version = driver().version; });
}

CUresult cuGetErrorString(CUresult status, const char** text) {
  return guarded([=] {
    static auto* const texts = new std::map<CUresult, std::string>{
        {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
        {CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"}};
    *text = texts->try_emplace(status, "error " + std::to_string(status)).first->second.c_str();
  });
}

CUresult cuGetProcAddress(const char* symbol, void** function, int /*version*/, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* found) {
  const std::string_view name = symbol;
  *function = name == "cuCtxSetFlags" || (name == "cuCtxRecordEvent" && driver().version >= kFirstWithContextEvents)
                  ? dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), symbol)
                  : nullptr;
  if (found != nullptr)
    *found = *function != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return call([=] { *count = driver().settings.devices; });
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return call([=] {
    context_of(index);
    *device = index;
  });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return call([=] { std::snprintf(name, size, "stand-in device %d", device); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return call([=] { std::ranges::fill(uuid->bytes, static_cast<char>(1 + device)); });
}

// For a UCX that was built with CUDA 12. In 13 this name is a macro for the one above.
CUresult older_uuid(CUuuid* uuid, CUdevice device) __asm__("cuDeviceGetUuid");
CUresult older_uuid(CUuuid* uuid, CUdevice device) { return cuDeviceGetUuid_v2(uuid, device); }

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) {
  return call([=] { *bytes = std::size_t{80} << 30; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call([=] {
    context_of(device);
    *value = attribute_of(attribute, device);
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return call([=] { *can = device != peer && device != kDeviceWithoutPeers && peer != kDeviceWithoutPeers; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return call([=] {
    Context& context = context_of(device);
    if (context.retains++ == 0) {
      context.device = device;
      context.lanes = {std::make_shared<Lane>(Lane{device, true})};
      ++driver().counts.contexts[device];
    }
    *handle = reinterpret_cast<CUcontext>(&context);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call([=] {
    expect(driver().contexts.at(device).retains > 0, CUDA_ERROR_INVALID_CONTEXT);
    --driver().contexts[device].retains;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call([=] {
    *flags = driver().contexts.at(device).flags;
    *active = driver().contexts[device].retains > 0;
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return call([=] { stack.push_back(&context_of(handle)); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return call([=] {
    expect(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    if (handle != nullptr) *handle = reinterpret_cast<CUcontext>(stack.back());
    stack.pop_back();
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return call([=] {
    Context* const context = handle != nullptr ? &context_of(handle) : nullptr;
    if (!stack.empty()) stack.pop_back();
    if (context != nullptr) stack.push_back(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return call([=] { *handle = stack.empty() ? nullptr : reinterpret_cast<CUcontext>(stack.back()); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call([=] {
    expect(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    *device = stack.back()->device;
  });
}

CUresult cuCtxGetId(CUcontext handle, unsigned long long* id) {
  return call([=] { *id = 1 + (handle != nullptr ? context_of(handle) : current()).device; });
}

CUresult cuCtxGetFlags(unsigned* flags) {
  return call([=] { *flags = current().flags; });
}

CUresult cuCtxSetFlags(unsigned flags) {
  return call([=] {
    current().flags = flags | CU_CTX_MAP_HOST;
    ++driver().counts.flag_changes;
  });
}

}  // extern "C"
}  // namespace dictcomm::stand_in
