#pragma once
#include <ucp/api/ucp.h>

#include <chrono>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <dictcomm/bytes.hpp>
#include <dictcomm/detail/byte_stream.hpp>

#include "transports/transport.hpp"
#include "transports/ucx/guest.hpp"
#include "transports/ucx/ucx_options.hpp"

namespace dictcomm::detail {

/// Owns a UCP context, its one worker and the endpoints to the other ranks.
class Worker {
 public:
  /// Throws `bootstrap`.
  explicit Worker(const UcxOptions& options);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  /// Delivers what was sent, for a bounded time.
  ~Worker();

  ucp_worker_h handle() const { return worker_.get(); }
  Bytes address() const;
  bool carries_cuda_memory() const;
  /// For as long as this lives. Throws `bootstrap`.
  ucp_mem_h register_cuda_memory(std::span<std::byte> memory);
  /// Whether shared memory has run so low that peers on this host may have none in common with this worker.
  bool lacks_shared_memory() const { return lacks_shared_memory_; }
  void set_peers(std::vector<Bytes> addresses);

  /// Connects at first use. Null once the peer is lost.
  ucp_ep_h endpoint(int rank) {
    Peer& peer = peers_[static_cast<std::size_t>(rank)];
    if (peer.endpoint == nullptr && !peer.lost) connect(rank);
    return peer.lost ? nullptr : peer.endpoint;
  }
  /// UCX opens sockets at the first message to or from a peer. Once all operations are done, settle() keeps those
  /// from the programs that this one execs.
  void expect(int rank) {
    if (!std::exchange(peers_[static_cast<std::size_t>(rank)].heard, true)) has_new_sockets_ = true;
  }
  void settle();
  /// Once all operations are done: whether peers will get what was sent even if this worker is never progressed again.
  /// Until then, progress it and ask again.
  bool flush();
  bool may_hold_bytes() const { return uses_tcp_ || !newly_connected_.empty(); }
  bool is_lost(int rank) const { return peers_[static_cast<std::size_t>(rank)].lost; }
  std::string transports(int rank) const;

  Transport::Mapping map(std::size_t size);
  std::byte* attach(int rank, ByteView key);

  void sleep(std::chrono::milliseconds limit);
  /// Drops every endpoint at once, failing whatever is in flight.
  void disconnect() noexcept { close_endpoints(UCP_EP_CLOSE_FLAG_FORCE); }

 private:
  struct Peer {
    Bytes address;
    ucp_ep_h endpoint = nullptr;
    bool lost = false;
    bool heard = false;
  };

  ucs_status_t start(const UcxOptions& options, const std::string& unwanted);
  void connect(int rank);
  void close_endpoints(std::uint32_t flags) noexcept;

  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucp_worker_destroy};
  const bool can_wake_;  // asking for that would rule out EFA
  std::set<int>
      event_fds_;  // the worker's one if it can wake; otherwise all that it opened, its transports' among them
  std::vector<int> newly_connected_;
  bool uses_tcp_ = false;
  void* flush_ = nullptr;  // the request, while there is one
  bool has_new_sockets_ = false;
  bool lacks_shared_memory_ = false;
  std::vector<Peer> peers_;
  std::vector<ucp_mem_h> mapped_;
  std::vector<ucp_rkey_h> attached_;
};

}  // namespace dictcomm::detail
