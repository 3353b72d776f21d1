#include "transports/ucx/cuda_module.hpp"

#include <dlfcn.h>
#include <fnmatch.h>
#include <link.h>
#include <ucs/config/global_opts.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <mutex>
#include <span>
#include <utility>

#include "transports/ucx/choices.hpp"

namespace dictcomm::detail {
namespace {

// Settings that ask for the module, and the launchers of an MPI that the program may yet load.
constexpr std::array kTellingVariables{"UCX_*cuda*", "UCX_*gdr*", "NCCL_*ucx*", "PMI_*", "PMIX_*", "OMPI_COMM_WORLD_*"};
constexpr std::array kTellingLibraries{"libuc[pt]*", "libmpi*"};
constexpr std::array kOwnFiles{"libuc[pt].*", "libuc[pt]-*", "libuct_*"};

std::mutex mutex;
bool is_left_out = false;

bool matches(std::span<const char* const> patterns, const char* text) {
  return std::ranges::any_of(patterns,
                             [text](const char* pattern) { return fnmatch(pattern, text, FNM_CASEFOLD) == 0; });
}

/// The same build may run with or without CUDA, and with UCX's either way, so this needs no header of CUDA's.
/// Null unless the process has loaded the driver.
template <class Argument>
auto driver_function(const char* name) -> int (*)(Argument) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return driver != nullptr ? reinterpret_cast<int (*)(Argument)>(dlsym(driver, name)) : nullptr;
}

/// Null if the thread has none, or the driver has not been started.
void* current_context() {
  void* context = nullptr;
  const auto get = driver_function<void**>("cuCtxGetCurrent");
  return get != nullptr && get(&context) == 0 ? context : nullptr;
}

bool driver_has_started() {
  int count = 0;
  const auto count_devices = driver_function<int*>("cuDeviceGetCount");
  return count_devices != nullptr && count_devices(&count) == 0;
}

bool loads_all_modules() {
  std::array<char, 16> modules{};
  return ucs_global_opts_get_value("MODULES", modules.data(), modules.size()) == UCS_OK &&
         std::string_view(modules.data()) == "all";
}

/// Such as ".../lib/ucx/libuct_cuda.so.0". UCX looks there first.
std::string module_path(const std::string& framework) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(ucs_global_opts_set_value), &library);
  const std::filesystem::path path = library.dli_fname != nullptr ? library.dli_fname : "";
  return path.parent_path() / "ucx" / ("lib" + framework + "_cuda.so.0");
}

bool needs_ucx_or_mpi(const dl_phdr_info& object) {
  const std::span segments(object.dlpi_phdr, object.dlpi_phnum);
  const auto dynamic = std::ranges::find(segments, ElfW(Word){PT_DYNAMIC}, &ElfW(Phdr)::p_type);
  if (dynamic == segments.end()) return false;
  const std::span entries(reinterpret_cast<const ElfW(Dyn)*>(object.dlpi_addr + dynamic->p_vaddr),
                          dynamic->p_memsz / sizeof(ElfW(Dyn)));
  const auto table = std::ranges::find(entries, DT_STRTAB, &ElfW(Dyn)::d_tag);
  if (table == entries.end()) return false;
  // The loader makes this address absolute only where it can write to it.
  const ElfW(Addr) names = table->d_un.d_ptr + (table->d_un.d_ptr < object.dlpi_addr ? object.dlpi_addr : 0);
  return std::ranges::any_of(entries, [names](const ElfW(Dyn) & entry) {
    return entry.d_tag == DT_NEEDED &&
           matches(kTellingLibraries, reinterpret_cast<const char*>(names + entry.d_un.d_val));
  });
}

bool holds_this_code(const dl_phdr_info& object) {
  const auto here = reinterpret_cast<ElfW(Addr)>(&is_left_out) - object.dlpi_addr;
  return std::ranges::any_of(std::span(object.dlpi_phdr, object.dlpi_phnum), [here](const ElfW(Phdr) & segment) {
    return segment.p_type == PT_LOAD && here - segment.p_vaddr < segment.p_memsz;
  });
}

bool ucx_may_have_other_users() {
  if (is_chosen("MODULES") || matches(kTellingVariables, ("UCX_" + users_choice("TLS").value_or("")).c_str()))
    return true;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (matches(kTellingVariables, *variable)) return true;
  }
  const auto is_user = [](dl_phdr_info* object, std::size_t /*size*/, void* /*data*/) {
    const bool is_ucx = matches(kOwnFiles, std::filesystem::path(object->dlpi_name).filename().c_str());
    return !is_ucx && !holds_this_code(*object) && needs_ucx_or_mpi(*object) ? 1 : 0;
  };
  return dl_iterate_phdr(is_user, nullptr) != 0;
}

}  // namespace

void load_modules_for_host(const std::function<void()>& load) {
  static bool is_first = true;
  const std::lock_guard lock(mutex);
  const bool leaves_out = std::exchange(is_first, false) && loads_all_modules() && !driver_has_started() &&
                          access(module_path("uct").c_str(), R_OK) == 0 && !ucx_may_have_other_users() &&
                          ucs_global_opts_set_value("MODULES", "^cuda") == UCS_OK;
  load();
  if (!leaves_out) return;
  is_left_out = true;
  ucs_global_opts_set_value("MODULES", "all");
}

void load_cuda_module() {
  const std::lock_guard lock(mutex);
  if (!std::exchange(is_left_out, false)) return;
  // As UCX does it. The module's constructors add its transports to those of all later contexts.
  void* const module = dlopen(module_path("uct").c_str(), RTLD_LAZY);
  void* const load_its_own = module != nullptr ? dlsym(module, "ucs_module_global_init") : nullptr;
  if (load_its_own != nullptr) reinterpret_cast<ucs_status_t (*)()>(load_its_own)();
}

std::string why_cuda_memory_is_unknown() {
  // This module tells UCX of allocations, and is the only one that needs the CUDA runtime.
  if (dlopen(module_path("ucm").c_str(), RTLD_LAZY) != nullptr)
    return "it has missed an allocation; set UCX_MEMTYPE_CACHE=n";
  return std::string("it cannot load the CUDA runtime (") + dlerror() +
         "); put that on LD_LIBRARY_PATH, or set UCX_MEMTYPE_CACHE=n";
}

CudaContextsHidden::CudaContextsHidden() {
  for (void* context = nullptr; current_context() != nullptr; contexts_.push_back(context)) {
    if (driver_function<void**>("cuCtxPopCurrent_v2")(&context) != 0) break;
  }
}

CudaContextsHidden::~CudaContextsHidden() {
  for (; !contexts_.empty(); contexts_.pop_back()) driver_function<void*>("cuCtxPushCurrent_v2")(contexts_.back());
}

}  // namespace dictcomm::detail
