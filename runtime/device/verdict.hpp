#pragma once
#include <cstdint>
#include <string_view>

namespace dictcomm::detail {

/// Whether device memory goes directly from one rank to another, and if not, why it is staged.
enum class Verdict : std::uint8_t {
  direct,
  no_device,
  not_wanted,
  no_cuda_in_ucx,
  no_peer_access,
  cannot_start,
  slower,
  // The link is faulty:
  zeros,
  damaged,
  nothing_arrived,
  damaged_in_flight
};

constexpr bool is_faulty(Verdict verdict) { return verdict >= Verdict::zeros; }

constexpr std::string_view reason(Verdict verdict) {
  constexpr std::string_view kReasons[] = {"the probe's data arrived intact",
                                           "a rank has no GPU",
                                           "the device path is set to staged",
                                           "this UCX, with its settings, cannot carry CUDA memory",
                                           "the GPUs have no peer access",
                                           "the direct path could not be set up",
                                           "the direct path is slower",
                                           "the probe's data arrived as zeros",
                                           "the probe's data arrived damaged",
                                           "the probe's data did not arrive",
                                           "data was damaged in flight, and sent again"};
  return kReasons[static_cast<int>(verdict)];
}

inline constexpr std::string_view kFaultyLinkAdvice =
    "the usual cause is an IOMMU or PCIe ACS between the GPUs: try the kernel option iommu=pt, or switch ACS off";

}  // namespace dictcomm::detail
