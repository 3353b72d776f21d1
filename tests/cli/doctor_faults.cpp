// Linked with the doctor, this gives it simulated GPUs and the fault that the variable FAULT names.
#include <ucp/api/ucp.h>

#include <cstdlib>
#include <string_view>

#include "tests/device/simulated_device.hpp"

namespace dictcomm::test {
namespace {

using Kind = LinkFault::Kind;

bool has_fault(std::string_view name) {
  const char* fault = std::getenv("FAULT");
  return fault != nullptr && fault == name;
}

[[maybe_unused]] const bool kIsInstalled = [] {
  static WatchedPlatform watched(simulated_platform());
  if (has_fault("zeros")) watched.fault = {.kind = Kind::zeros, .from = 1, .to = 0};
  // The probe's messages are smaller.
  if (has_fault("late")) watched.fault = {.kind = Kind::one_bit, .from = 1, .to = 0, .above = 8 << 20};
  if (has_fault("no_cuda")) watched.fault = {.kind = Kind::no_cuda_in_ucx};
  watched.has_devices = !has_fault("host");
  detail::use_platform(watched);
  return true;
}();

}  // namespace
}  // namespace dictcomm::test

// The linker's --wrap puts the second in place of UCX's function, and makes the first lead to it.
decltype(ucp_tag_send_nbx) real_send __asm__("__real_ucp_tag_send_nbx");
decltype(ucp_tag_send_nbx) spoiling_send __asm__("__wrap_ucp_tag_send_nbx");

ucs_status_ptr_t spoiling_send(ucp_ep_h peer, const void* data, std::size_t size, ucp_tag_t tag,
                               const ucp_request_param_t* params) {
  if (size >= 1 << 20 && dictcomm::test::has_fault("host") && std::getenv("DICTCOMM_RANK") == std::string_view("1"))
    static_cast<char*>(const_cast<void*>(data))[size - 1] ^= 1;
  return real_send(peer, data, size, tag, params);
}
