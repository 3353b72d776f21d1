#pragma once
#include <ucp/api/ucp.h>

#include <chrono>
#include <memory>
#include <mutex>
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

/// Owns a UCP context, its one worker and the endpoints to the other ranks. The transports of a communicator and of all
/// that are split off it share one, and then use it only under its lock.
class Worker {
 public:
  using Lock = std::unique_lock<std::recursive_mutex>;  // a signal's handler may exit from within UCX

  /// What one transport has of the worker's, and gives back by itself.
  struct Holdings {
    std::vector<ucp_mem_h> mapped;
    std::vector<ucp_rkey_h> attached;
    void* flush = nullptr;  ///< the request, while there is one
  };

  /// Throws `bootstrap`.
  explicit Worker(const UcxOptions& options);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  /// Delivers what was sent, for a bounded time.
  ~Worker();

  ucp_worker_h handle() const { return worker_.get(); }
  std::recursive_mutex& mutex() { return mutex_; }
  /// A number that no other transport on this worker has had. The first has 0.
  std::uint32_t new_branch() { return ++branches_; }
  Bytes address() const;
  bool carries_cuda_memory() const;
  /// For as long as this lives. Throws `bootstrap`.
  ucp_mem_h register_cuda_memory(std::span<std::byte> memory);
  /// Whether shared memory has run so low that peers on this host may have none in common with this worker.
  bool lacks_shared_memory() const { return lacks_shared_memory_; }
  void set_peers(int rank, std::vector<Bytes> addresses);
  int rank() const { return rank_; }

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
  bool flush(Holdings& holdings);
  bool may_hold_bytes() const { return uses_tcp_ || !newly_connected_.empty(); }
  bool is_lost(int rank) const { return peers_[static_cast<std::size_t>(rank)].lost; }
  std::string transports(int rank) const;

  Transport::Mapping map(std::size_t size, Holdings& holdings);
  std::byte* attach(int rank, ByteView key, Holdings& holdings);
  void give_back(Holdings& holdings) noexcept;

  /// Tells whether anything moved. That may have been for another thread, so those that sleep are woken.
  bool progress();
  /// How often something has.
  std::uint64_t moves() const { return moves_; }
  /// As Transport::sleep. Lets go of the lock meanwhile, if that is held.
  void sleep(std::chrono::milliseconds limit, int also = -1, Lock lock = {});
  /// A message to this peer was given up, so closing its endpoint must not wait for it.
  void give_up_on(int rank) { peers_[static_cast<std::size_t>(rank)].is_stuck = true; }
  /// Drops every endpoint at once, failing whatever is in flight.
  void disconnect() noexcept { close_endpoints(UCP_EP_CLOSE_FLAG_FORCE); }

 private:
  struct Peer {
    Bytes address;
    ucp_ep_h endpoint = nullptr;
    bool lost = false;
    bool heard = false;
    bool is_stuck = false;
  };

  ucs_status_t start(const UcxOptions& options, const std::string& unwanted);
  void connect(int rank);
  void wake_sleepers();
  void end_tcp_streams(bool at_once) const;
  void close_endpoints(std::uint32_t flags) noexcept;

  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucp_worker_destroy};
  const bool can_wake_;  // asking for that would rule out EFA
  // The worker's one if it can wake; otherwise all that it opened, its transports' among them.
  std::set<int> event_fds_;
  std::vector<int> newly_connected_;
  bool uses_tcp_ = false;
  bool has_new_sockets_ = false;
  bool lacks_shared_memory_ = false;
  std::vector<Peer> peers_;
  ucp_mem_h cuda_memory_ = nullptr;
  int rank_ = 0;
  std::recursive_mutex mutex_;
  std::uint32_t branches_ = 0;
  std::uint64_t moves_ = 0;
  int sleepers_ = 0;
};

}  // namespace dictcomm::detail
