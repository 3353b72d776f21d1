// Linked with the doctor, this damages the large messages that rank 1 sends.
#include <ucp/api/ucp.h>

#include <cstdlib>
#include <string_view>

// The linker's --wrap puts the second in place of UCX's function, and makes the first lead to it.
decltype(ucp_tag_send_nbx) real_send __asm__("__real_ucp_tag_send_nbx");
decltype(ucp_tag_send_nbx) spoiling_send __asm__("__wrap_ucp_tag_send_nbx");

ucs_status_ptr_t spoiling_send(ucp_ep_h peer, const void* data, std::size_t size, ucp_tag_t tag,
                               const ucp_request_param_t* params) {
  if (size >= 1 << 20 && std::getenv("DICTCOMM_RANK") == std::string_view("1"))
    static_cast<char*>(const_cast<void*>(data))[size - 1] ^= 1;
  return real_send(peer, data, size, tag, params);
}
