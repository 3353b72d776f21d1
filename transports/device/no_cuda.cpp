// Stands in for cuda.cpp in a build without the CUDA toolkit.
#include "transports/device/accelerator.hpp"

namespace dictcomm::detail {
namespace {

class NoCuda final : public Platform {
 public:
  int device_count() override { return 0; }
  std::string description() override { return "dictcomm was built without CUDA"; }
  std::optional<int> current_device() override { return std::nullopt; }
  std::unique_ptr<Accelerator> open(int /*index*/) override { throw Error(Errc::device, description()); }
  std::unique_ptr<Transport> direct_transport(const UcxOptions& /*options*/) override { return nullptr; }
};

}  // namespace

Platform& cuda_platform() {
  static NoCuda none;
  return none;
}

}  // namespace dictcomm::detail
