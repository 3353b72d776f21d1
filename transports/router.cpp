#include "transports/router.hpp"

#include <algorithm>

#include "transports/shm/shm_links.hpp"

namespace dictcomm::detail {
namespace {

// A look at the network is a system call, which a wait for shared memory alone makes this rarely.
constexpr unsigned kPollsBeforeServing = 64;

std::vector<int> joined(std::vector<int> ranks, const std::vector<int>& more) {
  ranks.insert(ranks.end(), more.begin(), more.end());
  std::ranges::sort(ranks);
  return ranks;
}

class Router final : public Transport {
 public:
  Router(std::unique_ptr<Transport>& network, int rank, std::span<const Neighbour> neighbours, bool needs_network)
      : shm_(rank, neighbours, needs_network), network_(std::move(network)), needs_network_(needs_network) {}
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;
  ~Router() override { shm_.close(); }  // before the mappings go

  std::unique_ptr<Transport> branch() override { return network_->branch(); }
  Bytes address() const override { return network_->address(); }
  void set_peers(int rank, std::vector<Bytes> addresses) override { network_->set_peers(rank, std::move(addresses)); }

  void send(int peer, std::span<const ByteView> parts) override {
    ShmLinks::Peer* const near = shm_.find(peer);
    near != nullptr ? near->send(parts) : far().send(peer, parts);
  }
  void send_eager(int peer, ByteView message) override {
    ShmLinks::Peer* const near = shm_.find(peer);
    near != nullptr ? near->send({&message, 1}) : far().send_eager(peer, message);
  }
  void receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> owner) override {
    ShmLinks::Peer* const near = shm_.find(peer);
    near != nullptr ? near->channel.expect({into.data(), into.size(), nullptr})
                    : far().receive(peer, into, std::move(owner));
  }
  void fetch(int peer, std::size_t size, ByteView& view) override {
    ShmLinks::Peer* const near = shm_.find(peer);
    near != nullptr ? near->channel.expect({nullptr, size, &view}) : far().fetch(peer, size, view);
  }
  void fetch_eager(int peer, ByteView& view) override {
    ShmLinks::Peer* const near = shm_.find(peer);
    near != nullptr ? near->channel.expect({nullptr, 0, &view}) : far().fetch_eager(peer, view);
  }
  void swap_eager(int rank, ByteView message, std::span<ByteView> messages) override {
    shm_.swap_eager(message, messages);
    for (int peer = 0; needs_network_ && peer < std::ssize(messages); ++peer) {
      if (peer == rank || shm_.has(peer)) continue;
      far().send_eager(peer, message);
      far().fetch_eager(peer, messages[peer]);
    }
  }

  bool is_shm(int peer) const override { return shm_.has(peer); }
  std::size_t best_fetch_bytes() const override { return Mailbox::kBufferBytes; }

  void release() override {
    shm_.release();
    if (needs_network_) network_->release();
  }

  Progress progress() override {
    const Progress near = shm_.progress();
    if (!awaits_network_) {
      // A peer may be waiting for this rank's half of a new connection.
      if (needs_network_ && near == Progress::idle && ++idle_polls_ % kPollsBeforeServing == 0) network_->serve();
      return near;
    }
    const Progress far = network_->progress();
    awaits_network_ = far != Progress::done;
    if (near == far) return near;
    return near == Progress::moving || far != Progress::idle ? Progress::moving : Progress::idle;
  }
  bool serve() override { return needs_network_ && network_->serve(); }

  void sleep(std::chrono::milliseconds limit, int /*also*/) override { shm_.sleep(limit, *network_); }

  std::vector<int> awaited() const override { return joined(shm_.unfinished(false), network_->awaited()); }
  std::vector<int> lost() const override { return joined(shm_.unfinished(true), network_->lost()); }

  void abandon() noexcept override {
    shm_.close();
    network_->abandon();
  }
  void reclaim() noexcept override { network_->reclaim(); }

  std::string path(int peer) const override {
    return shm_.has(peer) ? "mapped (" + network_->path(peer) + ")" : network_->path(peer);
  }
  Mapping map(std::size_t size) override { return network_->map(size); }
  std::byte* attach(int peer, ByteView key) override { return network_->attach(peer, key); }

 private:
  Transport& far() {
    awaits_network_ = true;
    return *network_;
  }

  ShmLinks shm_;  // first, so that the caller keeps its transport if this throws
  std::unique_ptr<Transport> network_;
  const bool needs_network_;
  bool awaits_network_ = false;
  unsigned idle_polls_ = 0;
};

}  // namespace

Transport::Mapping map_mailboxes(Transport& network, std::size_t neighbours) {
  Transport::Mapping mapping = network.map(ShmLinks::bytes_for(neighbours));
  if (mapping.data != nullptr) ShmLinks::prepare(mapping.data, neighbours);
  return mapping;
}

void add_router(std::unique_ptr<Transport>& network, int rank, std::span<const Neighbour> neighbours,
                bool needs_network) {
  try {
    network = std::make_unique<Router>(network, rank, neighbours, needs_network);
  } catch (const std::system_error& error) {
    throw Error(Errc::bootstrap, "rank " + std::to_string(rank) + " cannot open " + error.what(), {rank});
  }
}

}  // namespace dictcomm::detail
