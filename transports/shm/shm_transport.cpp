#include "transports/shm/shm_transport.hpp"

#include <algorithm>
#include <vector>

#include "base/scratch.hpp"
#include "transports/shm/channel.hpp"
#include "transports/shm/eager_slots.hpp"

namespace dictcomm::detail {
namespace {

constexpr unsigned kPollsBeforeRinging = 32;

EagerSlots* slots_of(std::byte* memory) { return reinterpret_cast<EagerSlots*>(memory + sizeof(Doorbell)); }

/// The mailbox in `owner`'s memory for `reader`.
Mailbox* mailbox(std::byte* memory, int owner, int reader) {
  return reinterpret_cast<Mailbox*>(slots_of(memory) + 1) + (reader < owner ? reader : reader - 1);
}

class ShmTransport final : public Transport {
 public:
  ShmTransport(std::unique_ptr<Transport> mapper, int rank, std::span<std::byte* const> memories)
      : mapper_(std::move(mapper)),
        rank_(rank),
        doorbell_(reinterpret_cast<Doorbell*>(memories[rank])),
        slots_(slots_of(memories[rank])) {
    for (int peer = 0; peer < std::ssize(memories); ++peer) {
      if (peer == rank) continue;
      peers_.push_back({peer,
                        Channel(mailbox(memories[rank], rank, peer), mailbox(memories[peer], peer, rank), rank < peer),
                        reinterpret_cast<Doorbell*>(memories[peer]), slots_of(memories[peer])});
    }
  }
  ShmTransport(const ShmTransport&) = delete;
  ShmTransport& operator=(const ShmTransport&) = delete;
  ~ShmTransport() override { close(); }

  std::unique_ptr<Transport> branch() override { return mapper_->branch(); }
  Bytes address() const override { return mapper_->address(); }
  void set_peers(int rank, std::vector<Bytes> addresses) override { mapper_->set_peers(rank, std::move(addresses)); }

  void send(int peer, std::span<const ByteView> parts) override {
    Peer& to = peer_of(peer);
    to.channel.send(parts);
    if (!to.channel.can_write()) return;
    to.channel.write();
    to.must_ring = true;
  }
  void send_eager(int peer, ByteView message) override { send(peer, {&message, 1}); }
  void receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> /*owner*/) override {
    peer_of(peer).channel.expect({into.data(), into.size(), nullptr});
  }
  void fetch(int peer, std::size_t size, ByteView& view) override {
    peer_of(peer).channel.expect({nullptr, size, &view});
  }
  void fetch_eager(int peer, ByteView& view) override { fetch(peer, 0, view); }
  void swap_eager(int /*rank*/, ByteView message, std::span<ByteView> messages) override {
    slots_->write(++written_, message);
    written_bytes_ = message.size();
    is_swapping_ = true;
    for (Peer& peer : peers_) {
      if (message.size() > EagerSlots::kCapacity) send_eager(peer.rank, message);
      peer.message = &messages[peer.rank];
      peer.must_ring = true;
    }
  }
  bool is_shm() const override { return true; }
  std::size_t best_fetch_bytes() const override { return Mailbox::kBufferBytes; }

  void release() override {
    scratch_.release();
    for (Peer& peer : peers_) peer.must_ring |= peer.channel.release();
  }

  Progress progress() override {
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

  void sleep(std::chrono::milliseconds limit) override {
    ring();
    doorbell_->sleep(limit, [this] {
      return std::ranges::any_of(peers_, [this](Peer& peer) {
        return has_written(peer) || peer.channel.can_write() || peer.channel.can_read();
      });
    });
  }

  std::vector<int> awaited() const override { return unfinished(false); }
  std::vector<int> lost() const override { return unfinished(true); }

  void abandon() noexcept override {
    close();
    mapper_->abandon();
  }

  std::string path(int peer) const override {
    return doorbell_ != nullptr ? "mapped (" + mapper_->path(peer) + ")" : "";
  }
  Mapping map(std::size_t size) override { return mapper_->map(size); }
  std::byte* attach(int peer, ByteView key) override { return mapper_->attach(peer, key); }

 private:
  struct Peer {
    int rank;
    Channel channel;
    Doorbell* doorbell;
    const EagerSlots* slots;
    ByteView* message = nullptr;  // while one is awaited in its slot
    bool must_ring = false;

    bool is_done() const { return message == nullptr && channel.is_done(); }
  };

  Peer& peer_of(int rank) { return peers_[rank < rank_ ? rank : rank - 1]; }

  bool has_written(const Peer& peer) const { return peer.message != nullptr && peer.slots->has(written_); }

  void take_eager(Peer& peer) {
    ByteView& message = *std::exchange(peer.message, nullptr);
    message = peer.slots->read(written_);
    if (message.empty()) fetch_eager(peer.rank, message);
  }

  void ring() {
    fence_.fetch_add(1);  // a full fence, and one that ThreadSanitizer accepts
    for (Peer& peer : peers_) {
      if (std::exchange(peer.must_ring, false)) peer.doorbell->ring();
    }
  }

  std::vector<int> unfinished(bool only_closed) const {
    std::vector<int> ranks;
    for (const Peer& peer : peers_) {
      if (!peer.is_done() && (!only_closed || peer.doorbell->closed != 0)) ranks.push_back(peer.rank);
    }
    return ranks;
  }

  void close() noexcept {
    if (doorbell_ != nullptr) std::exchange(doorbell_, nullptr)->closed = 1;
    peers_.clear();
  }

  std::unique_ptr<Transport> mapper_;
  int rank_;
  Doorbell* doorbell_;
  EagerSlots* slots_;
  std::uint64_t written_ = 0;
  std::size_t written_bytes_ = 0;  // the best guess at the size of the next message
  bool is_swapping_ = false;

  std::vector<Peer> peers_;
  Scratch scratch_;
  unsigned idle_polls_ = 0;
  std::atomic<unsigned> fence_ = 0;
};

}  // namespace

Transport::Mapping map_mailboxes(Transport& transport, int ranks) {
  const std::size_t size = sizeof(Doorbell) + sizeof(EagerSlots) + (ranks - 1) * sizeof(Mailbox);
  Transport::Mapping mapping = transport.map(size);
  if (mapping.data != nullptr) std::memset(mapping.data, 0, size);
  return mapping;
}

std::unique_ptr<Transport> make_shm_transport(std::unique_ptr<Transport> mapper, int rank,
                                              std::span<std::byte* const> mailboxes) {
  return std::make_unique<ShmTransport>(std::move(mapper), rank, mailboxes);
}

}  // namespace dictcomm::detail
