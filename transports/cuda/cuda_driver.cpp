#include "transports/cuda/cuda_driver.hpp"

#include <dlfcn.h>

namespace dictcomm::detail {
namespace {

CudaDriver load() {
  CudaDriver driver;
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) return driver;
  driver.is_loaded = true;
  const auto find = [&]<class Function>(Function*& function, const char* symbol) {
    function = reinterpret_cast<Function*>(dlsym(library, symbol));
    driver.is_loaded &= function != nullptr;
  };
#define DICTCOMM_TEXT(symbol) #symbol
#define DICTCOMM_FIND(name) find(driver.name, DICTCOMM_TEXT(name));
  DICTCOMM_CUDA_FUNCTIONS(DICTCOMM_FIND)
  return driver;
}

}  // namespace

const CudaDriver& cuda_driver() {
  static const CudaDriver kDriver = load();
  return kDriver;
}

}  // namespace dictcomm::detail
