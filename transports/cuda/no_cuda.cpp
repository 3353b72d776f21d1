// Stands in for cuda.cpp in a build without the CUDA toolkit.
#include "transports/cuda/accelerator.hpp"

namespace dictcomm::detail {

int device_count() { return 0; }

std::string describe_devices() {
  return "dictcomm was built without CUDA; put nvcc on PATH, and build it again with -DDICTCOMM_CUDA=ON, which pip "
         "takes from CMAKE_ARGS";
}

std::optional<int> current_device() { return std::nullopt; }

std::unique_ptr<Accelerator> open_device(int /*index*/) { throw Error(Errc::device, describe_devices()); }

}  // namespace dictcomm::detail
