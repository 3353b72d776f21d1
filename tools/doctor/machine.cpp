#include "tools/doctor/machine.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/statvfs.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "transports/bootstrap/host.hpp"
#include "transports/ucx/ucx_transport.hpp"

namespace dictcomm::detail::doctor {
namespace {

std::string first_word(const std::string& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

std::string iommu_state() {
  std::set<std::string> types;
  int groups = 0;
  std::error_code missing;
  for (const auto& group : std::filesystem::directory_iterator("/sys/kernel/iommu_groups", missing)) {
    const std::string type = first_word(group.path() / "type");
    types.insert(type.empty() ? "unknown" : type);
    ++groups;
  }
  if (groups == 0) return "no IOMMU groups (a virtual machine or a sandbox may hide them)";
  return fmt::format("{} IOMMU groups of type {} (DMA translates, identity passes through)", groups,
                     fmt::join(types, ", "));
}

}  // namespace

RankFacts inspect_machine(Gpu* gpu, const UcxOptions& options) {
  RankFacts facts{.host = host_name(),
                  .pid = getpid(),
                  .version = DICTCOMM_VERSION,
                  .ucx = ucp_get_version_string(),
                  .cuda = describe_devices(),
                  .driver = first_word("/sys/module/nvidia/version"),
                  .iommu = iommu_state()};
  if (struct statvfs shm{}; statvfs("/dev/shm", &shm) == 0) facts.shm_free_bytes = shm.f_bavail * shm.f_frsize;
  if (gpu == nullptr) return facts;
  facts.gpu = gpu->api().name();
  facts.gpu_id = gpu->api().uuid();
  const DeviceScope scope(gpu->api());
  make_cuda_transport(options, [&facts] {
    facts.ucx_carries_cuda = true;
    return std::span<std::byte>();
  });
  return facts;
}

}  // namespace dictcomm::detail::doctor
