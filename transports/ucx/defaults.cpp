#include "transports/ucx/defaults.hpp"

#include "transports/ucx/choices.hpp"

namespace dictcomm::detail {
namespace {

/// ucp_config_modify would override the user's choice.
void set_default(ucp_config_t* config, const std::string& name, const char* value) {
  if (!is_chosen(name)) ucp_config_modify(config, name.c_str(), value);
}

/// Before 1.17, a transport's setting is known only without its prefix, and applies to every transport that has it.
bool knows_prefixes() { return is_ucx_at_least(17); }

/// UCX completes a half-written zero-copy send twice if its socket then fails, which aborts or corrupts a request.
/// Copying is as fast, in segments as large as a receiver takes.
void copy_tcp_sends(ucp_config_t* config) {
  if (knows_prefixes()) {
    set_default(config, "TCP_MAX_IOV", "0");
  } else {  // where a MAX_IOV of zero would reach cma too
    set_default(config, "ZCOPY_THRESH", "inf");
    if (!is_chosen("TCP_PUT_ENABLE")) set_default(config, "PUT_ENABLE", "n");
  }
  if (is_chosen("TCP_TX_SEG_SIZE") || is_chosen("TCP_RX_SEG_SIZE") || is_chosen("RX_SEG_SIZE")) return;
  set_default(config, knows_prefixes() ? "TCP_TX_SEG_SIZE" : "TX_SEG_SIZE", "64k");
}

/// The call's timeout alone says how long a network may be down. TCP would give up on an idle peer after 30 s, and on
/// bytes that are not acknowledged after 15 minutes.
void outlast_outages(ucp_config_t* config) {
  if (!is_chosen("TCP_KEEPIDLE") && !is_chosen("TCP_KEEPCNT") && !is_chosen("TCP_KEEPINTVL"))
    set_default(config, knows_prefixes() ? "TCP_KEEPIDLE" : "KEEPIDLE", "inf");
  if (is_ucx_at_least(22)) set_default(config, "TCP_USER_TIMEOUT", "2000000s");  // about the most that Linux takes
}

/// If a blocking connect() is refused just as UCX takes over a socket of a peer that has died, UCX frees an endpoint
/// that it goes on using. And to a host that has vanished, it would block for minutes.
void connect_without_blocking(ucp_config_t* config) {
  if (!is_chosen("TCP_CONN_NB")) set_default(config, knows_prefixes() ? "TCP_CONN_NB" : "CONN_NB", "y");
}

}  // namespace

void set_defaults(ucp_config_t* config, const UcxOptions& options, std::string unwanted) {
  // Endpoints report a dead peer, where by default UCX would abort or hang. But in that mode UCX silently drops the
  // shared-memory transports for TCP, 30 times slower, unless each is told that it can handle errors too.
  set_default(config, "MM_ERROR_HANDLING", "y");
  set_default(config, knows_prefixes() ? "CMA_MEMORY_INVALIDATE" : "MEMORY_INVALIDATE", "y");
  copy_tcp_sends(config);
  outlast_outages(config);
  connect_without_blocking(config);
  // Flushing a worker must wait for nothing but its own bytes. Flushing its endpoints needs an answer from each peer,
  // which may have returned from the call. No promise would hold with that, so it is not the user's to choose.
  ucp_config_modify(config, "FLUSH_WORKER_EPS", "n");
  // Once the room in /dev/shm has fallen to a mark, as other ranks take theirs, UCX 1.22 takes private memory for its
  // shared queues and crashes. So the mark is zero, and running out is an error.
  if (knows_prefixes()) {
    set_default(config, "POSIX_SHM_MIN_SIZE", "0");
    set_default(config, "SM_ALLOC", "md");
  }
  if (options.single_host) {
    set_default(config, "NET_DEVICES", "lo");
  } else if (!options.net_devices.empty() && !is_chosen("NET_DEVICES")) {
    set_default(config, "NET_DEVICES", options.net_devices.c_str());
    if (!is_chosen("TLS")) set_default(config, "WARN_INVALID_CONFIG", "n");  // the list has ports that are down
  }
  if (options.cuda_memory) {
    set_default(config, "RNDV_THRESH", "0");  // eager messages go through the host, in copies that block
    // UCX would try device memory for its fragments by allocating and freeing some, which waits for the whole device.
    if (knows_prefixes()) set_default(config, "RNDV_FRAG_MEM_TYPES", "host");
  } else {
    unwanted += ",cuda";  // messages between hosts' memories must never make a context on a GPU
  }
  if (!unwanted.empty()) set_default(config, "TLS", ('^' + unwanted.substr(1)).c_str());
}

}  // namespace dictcomm::detail
