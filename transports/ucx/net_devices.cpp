#include "transports/ucx/net_devices.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <glob.h>
#include <unistd.h>

#include <filesystem>
#include <span>

namespace dictcomm::detail {
namespace {

constexpr std::size_t kMostDevices = 64;  // UCX aborts on a longer list

bool is_bridge(const std::string& interface) {
  return access(fmt::format("/sys/class/net/{}/bridge", interface).c_str(), F_OK) == 0;
}

/// Such as "mlx5_0:1". Older versions of UCX cannot be told what to leave out, only what to use.
void add_rdma_ports(std::vector<std::string>& devices) {
  const std::string folder = "/sys/class/infiniband/";
  glob_t ports{};
  if (glob((folder + "*/ports/*").c_str(), 0, nullptr, &ports) == 0) {
    for (const char* port : std::span(ports.gl_pathv, ports.gl_pathc)) {
      const std::string_view path = port + folder.size();
      devices.push_back(fmt::format("{}:{}", path.substr(0, path.find('/')), path.substr(path.rfind('/') + 1)));
    }
  }
  globfree(&ports);
}

}  // namespace

bool has_efa() {
  std::error_code absent;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", absent)) {
    if (std::filesystem::read_symlink(device.path() / "device/driver", absent).filename() == "efa") return true;
  }
  return false;
}

std::string choose_net_devices(const std::vector<InterfaceAddress>& own, const std::set<std::string>& taken_elsewhere) {
  std::set<std::string> seen;
  std::vector<std::string> devices;
  for (const auto& [interface, address] : own) {
    if (!seen.insert(interface).second) continue;  // UCX uses only an interface's first address
    if (!taken_elsewhere.contains(address.text()) && !is_bridge(interface)) devices.push_back(interface);
  }
  if (devices.empty() || devices.size() == seen.size()) return "";
  devices.emplace_back("lo");
  add_rdma_ports(devices);
  return devices.size() <= kMostDevices ? fmt::format("{}", fmt::join(devices, ",")) : "";
}

}  // namespace dictcomm::detail
