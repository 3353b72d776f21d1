#pragma once
#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "base/scratch.hpp"
#include "transports/shm/channel.hpp"
#include "transports/shm/doorbell.hpp"
#include "transports/shm/eager_slots.hpp"
#include "transports/shm/neighbour.hpp"
#include "transports/transport.hpp"

namespace dictcomm::detail {

/// Carries messages between ranks of one host by plain copies through each other's mailboxes. No rank reaches any
/// other memory of a peer. Transport has the meanings of its methods.
class ShmLinks {
 public:
  using Progress = Transport::Progress;

  /// The memory of each of this many neighbours.
  static std::size_t bytes_for(std::size_t neighbours) {
    return sizeof(Doorbell) + sizeof(EagerSlots) + (neighbours - 1) * sizeof(Mailbox);
  }

  /// Before a peer attaches it. The buffers stay untouched, so they cost nothing until they are used.
  static void prepare(std::byte* memory, std::size_t neighbours) {
    std::memset(memory, 0, bytes_for(1));
    for (std::size_t before = 1; before < neighbours; ++before)
      std::memset(memory + bytes_for(before), 0, offsetof(Mailbox, buffers));
  }

  /// `neighbours` are ascending, and `rank` is among them. With `has_network`, sleep() is woken through a socket.
  ShmLinks(int rank, std::span<const Neighbour> neighbours, bool has_network) {
    const auto own = std::ranges::find(neighbours, rank, &Neighbour::rank);
    const auto me = own - neighbours.begin();
    doorbell_ = reinterpret_cast<Doorbell*>(own->memory);
    slots_ = slots_of(own->memory);
    if (has_network) doorbell_->socket = socket_.emplace().name();
    for (int other = 0; other < std::ssize(neighbours); ++other) {
      const auto [peer, memory] = neighbours[other];
      if (other == me || memory == nullptr) continue;
      peers_.push_back({peer, Channel(mailbox(own->memory, me, other), mailbox(memory, other, me), me < other),
                        reinterpret_cast<Doorbell*>(memory), slots_of(memory)});
    }
  }
  ShmLinks(const ShmLinks&) = delete;
  ShmLinks& operator=(const ShmLinks&) = delete;
  ~ShmLinks() { close(); }

  struct Peer {
    int rank;
    Channel channel;
    Doorbell* doorbell;
    const EagerSlots* slots;
    ByteView* message = nullptr;  ///< while one is awaited in its slot
    bool must_ring = false;

    bool is_done() const { return message == nullptr && channel.is_done(); }
    void send(std::span<const ByteView> parts) {
      channel.send(parts);
      if (!channel.can_write()) return;
      channel.write();
      must_ring = true;
    }
  };

  /// Null if there is no link to that rank.
  Peer* find(int rank) {
    const auto found = std::ranges::find(peers_, rank, &Peer::rank);
    return found != peers_.end() ? &*found : nullptr;
  }
  bool has(int rank) const { return std::ranges::count(peers_, rank, &Peer::rank) != 0; }

  /// With the peers that it has.
  void swap_eager(ByteView message, std::span<ByteView> messages) {
    slots_->write(++written_, message);
    written_bytes_ = message.size();
    is_swapping_ = true;
    for (Peer& peer : peers_) {
      if (message.size() > EagerSlots::kCapacity) peer.send({&message, 1});
      peer.message = &messages[peer.rank];
      peer.must_ring = true;
    }
  }

  void release() {
    scratch_.release();
    for (Peer& peer : peers_) peer.must_ring |= peer.channel.release();
  }

  Progress progress() {
    bool moved = false;
    bool done = true;
    for (Peer& peer : peers_) {
      if (has_written(peer)) {
        take_eager(peer);
        moved = true;
      }
      if (!peer.channel.is_done()) {
        const bool writes = peer.channel.can_write();
        if (writes) peer.channel.write();
        const bool reads = peer.channel.can_read();
        if (reads) peer.channel.read(scratch_);
        moved |= writes || reads;
        peer.must_ring |= writes || reads;
      }
      done &= peer.is_done();
    }
    // The fence waits for this rank's stores to reach the peers, so it is put off while an answer is likely.
    if (done || moved || ++idle_polls_ % kPollsBeforeRinging == 0) ring();
    if (done && std::exchange(is_swapping_, false)) slots_->prepare(written_ + 1, written_bytes_);
    return done ? Progress::done : moved ? Progress::moving : Progress::idle;
  }

  /// Sleeps in the network's transport, if this has been told that there is one.
  void sleep(std::chrono::milliseconds limit, Transport& network) {
    ring();
    const auto has_work = [this] {
      return std::ranges::any_of(peers_, [this](Peer& peer) {
        return has_written(peer) || peer.channel.can_write() || peer.channel.can_read();
      });
    };
    doorbell_->sleep(has_work, [&] {
      if (!socket_) return doorbell_->await_ring(limit);
      network.sleep(limit, socket_->fd());
      socket_->clear();
    });
  }

  std::vector<int> unfinished(bool only_closed) const {
    std::vector<int> ranks;
    for (const Peer& peer : peers_) {
      if (!peer.is_done() && (!only_closed || peer.doorbell->closed != 0)) ranks.push_back(peer.rank);
    }
    return ranks;
  }

  /// From here on it has no peers, and touches no shared memory.
  void close() noexcept {
    if (doorbell_ != nullptr) std::exchange(doorbell_, nullptr)->closed = 1;
    peers_.clear();
  }

 private:
  static constexpr unsigned kPollsBeforeRinging = 32;

  static EagerSlots* slots_of(std::byte* memory) { return reinterpret_cast<EagerSlots*>(memory + sizeof(Doorbell)); }
  /// The one in `owner`'s memory for `reader`, who are positions among the neighbours.
  static Mailbox* mailbox(std::byte* memory, std::ptrdiff_t owner, std::ptrdiff_t reader) {
    return reinterpret_cast<Mailbox*>(slots_of(memory) + 1) + (reader < owner ? reader : reader - 1);
  }

  bool has_written(const Peer& peer) const { return peer.message != nullptr && peer.slots->has(written_); }

  void take_eager(Peer& peer) const {
    ByteView& message = *std::exchange(peer.message, nullptr);
    message = peer.slots->read(written_);
    if (message.empty()) peer.channel.expect({nullptr, 0, &message});
  }

  void ring() {
    fence_.fetch_add(1);  // a full fence, and one that ThreadSanitizer accepts
    for (Peer& peer : peers_) {
      if (std::exchange(peer.must_ring, false)) peer.doorbell->ring(socket_ ? &*socket_ : nullptr);
    }
  }

  Doorbell* doorbell_;
  EagerSlots* slots_;
  std::uint64_t written_ = 0;
  std::size_t written_bytes_ = 0;  // the best guess at the size of the next message
  bool is_swapping_ = false;

  std::vector<Peer> peers_;
  Scratch scratch_;
  unsigned idle_polls_ = 0;
  std::atomic<unsigned> fence_ = 0;
  std::optional<WakeSocket> socket_;
};

}  // namespace dictcomm::detail
