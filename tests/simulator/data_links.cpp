#include "tests/simulator/data_links.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <set>

namespace dictcomm::sim {
namespace {

using detail::ByteView;

constexpr std::byte kGarbage{0x41};

struct Message {
  Bytes bytes;
  bool is_eager;
  bool is_buffered;  // otherwise it lies with its sender until it is received
  bool is_acknowledged = false;
};

Bytes joined(std::span<const ByteView> parts) {
  Bytes bytes;
  for (const ByteView part : parts) bytes.insert(bytes.end(), part.begin(), part.end());
  return bytes;
}

}  // namespace

struct DataLinks::Port {
  Process& process;
  std::map<int, std::list<std::shared_ptr<Message>>> arrived{};  // by sender
  bool is_closed = false;

  bool is_gone() const { return is_closed || process.is_dead(); }
};

class DataLinks::Transport final : public detail::Transport {
 public:
  Transport(DataLinks& links, Process& process)
      : links_(links),
        network_(links.network_),
        address_(static_cast<int>(links.ports_.size())),
        port_(*links.ports_.emplace_back(std::make_unique<Port>(Port{process}))) {}
  ~Transport() override { port_.is_closed = true; }

  std::unique_ptr<detail::Transport> branch() override { return links_.open(port_.process); }
  Bytes address() const override { return joined(std::array{std::as_bytes(std::span<const int>(&address_, 1))}); }
  void set_peers(int rank, std::vector<Bytes> addresses) override {
    std::vector<int> peers;
    peers.reserve(addresses.size());
    for (const Bytes& address : addresses) peers.push_back(detail::ByteReader(address).get<int>());
    set_ports(rank, std::move(peers));
  }
  void set_ports(int rank, std::vector<int> peers) {
    rank_ = rank;
    peers_ = std::move(peers);
  }

  void send(int peer, std::span<const ByteView> parts) override { post(peer, parts, false); }
  void send_eager(int peer, ByteView message) override { post(peer, {&message, 1}, true); }
  void receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> /*owner*/) override {
    require(!into.empty(), "receives an empty message from", peer);
    receives_.push_back({peer, into.size(), into.data(), nullptr});
  }
  void fetch(int peer, std::size_t size, ByteView& view) override {
    require(size != 0, "fetches an empty message from", peer);
    receives_.push_back({peer, size, nullptr, &view});
  }
  void fetch_eager(int peer, ByteView& view) override { receives_.push_back({peer, 0, nullptr, &view}); }

  /// A view that is used too long shows garbage.
  void release() override {
    if (!receives_.empty()) require(false, "releases its views while it awaits", receives_.front().peer);
    for (Bytes& bytes : fetched_) std::ranges::fill(bytes, kGarbage);
    if (!fetched_.empty()) released_ = std::exchange(fetched_, {});
  }

  Progress progress() override {
    port_.process.await_end_of_stall();
    if (port_.process.is_dead()) throw Process::Killed();
    const std::size_t finished = receives_.remove_if([this](const Receive& each) { return try_to_finish(each); }) +
                                 sends_.remove_if([this](const Send& each) { return try_to_finish(each); });
    if (receives_.empty() && sends_.empty()) return Progress::done;
    return finished != 0 ? Progress::moving : Progress::idle;
  }
  void sleep(std::chrono::milliseconds limit, int /*also*/) override { port_.process.await_data(limit); }

  std::vector<int> awaited() const override {
    std::set<int> peers;
    for (const Receive& each : receives_) peers.insert(each.peer);
    for (const Send& each : sends_) peers.insert(each.peer);
    return {peers.begin(), peers.end()};
  }
  std::vector<int> lost() const override {
    std::vector<int> peers = awaited();
    std::erase_if(peers, [this](int peer) {
      return !port_of(peer).is_gone() || network_.is_cut(port_.process, port_of(peer).process);
    });
    return peers;
  }
  void abandon() noexcept override { port_.is_closed = true; }

  bool is_shm(int peer) const override {
    return network_.weather().is_shm && port_of(peer).process.host() == port_.process.host();
  }
  std::size_t best_fetch_bytes() const override { return 256; }
  std::string path(int /*peer*/) const override { return "simulated"; }
  Mapping map(std::size_t /*size*/) override { return {}; }
  std::byte* attach(int /*peer*/, ByteView /*key*/) override { return nullptr; }

 private:
  struct Receive {
    int peer;
    std::size_t size;  // 0 for an eager message
    std::byte* into;
    ByteView* view;
  };
  struct Send {
    int peer;
    std::vector<ByteView> parts;
    std::shared_ptr<Message> message;
  };

  Port& port_of(int peer) const { return *links_.ports_[peers_.at(peer)]; }
  Wire& wire_to(int peer) {
    return wires_.try_emplace(peer, Wire{&port_.process, &port_of(peer).process}).first->second;
  }

  void require(bool condition, const char* or_else, int peer) const {
    if (!condition) network_.breach(fmt::format("rank {} {} rank {}", rank_, or_else, peer));
  }

  void post(int peer, std::span<const ByteView> parts, bool is_eager) {
    if (port_.process.is_dead()) throw Process::Killed();
    const int odds = network_.weather().unbuffered_one_in;
    const auto message =
        std::make_shared<Message>(Message{joined(parts), is_eager, odds == 0 || !network_.random().one_in(odds)});
    require(peer != rank_ && !message->bytes.empty(), "sends nothing, or to itself, as it sends to", peer);
    port_.process.count_message(port_of(peer).process, message->bytes.size(), is_eager);
    sends_.push_back({peer, {parts.begin(), parts.end()}, message});
    network_.carry(wire_to(peer), message->bytes.size(),
                   [&network = network_, &sender = port_.process, &port = port_of(peer), from = rank_, message] {
                     if (sender.is_dead() && network.drops_last_words({&sender, &port.process})) return;
                     port.arrived[from].push_back(message);
                     port.process.notify_of_data();
                   });
  }

  bool try_to_finish(const Send& send) const {
    if (!send.message->is_buffered && !send.message->is_acknowledged) return false;
    require(joined(send.parts) == send.message->bytes, "has changed bytes that it was still sending to", send.peer);
    return true;
  }

  bool try_to_finish(const Receive& receive) {
    auto& arrived = port_.arrived[receive.peer];
    if (arrived.empty()) return false;
    const std::shared_ptr<Message> message = arrived.front();
    Port& sender = port_of(receive.peer);
    // UCX reads a large message where it lies, even after the sender has given up and its program reuses the memory.
    const bool is_withdrawn = !message->is_buffered && sender.is_gone();
    if (is_withdrawn && (is_shm(receive.peer) || message->is_eager || sender.process.is_dead())) return false;
    require(message->is_eager ? receive.size == 0 : receive.size == message->bytes.size(),
            "expects a message of another kind or size than it gets from", receive.peer);
    arrived.pop_front();

    Bytes bytes = is_withdrawn ? Bytes(message->bytes.size(), kGarbage) : message->bytes;
    links_.has_given_garbage_ |= is_withdrawn;
    if (receive.into != nullptr) {
      std::memcpy(receive.into, bytes.data(), bytes.size());
    } else {
      *receive.view = fetched_.emplace_back(std::move(bytes));
    }
    if (message->is_buffered) return true;
    network_.carry(wire_to(receive.peer), 0, [&sender, message] {
      message->is_acknowledged = true;
      sender.process.notify_of_data();
    });
    return true;
  }

  DataLinks& links_;
  Network& network_;
  const int address_;
  Port& port_;
  int rank_ = 0;
  std::vector<int> peers_;  // their addresses
  std::map<int, Wire> wires_;
  std::list<Receive> receives_;
  std::list<Send> sends_;
  std::vector<Bytes> fetched_;
  std::vector<Bytes> released_;
};

DataLinks::DataLinks(Network& network) : network_(network) {}
DataLinks::~DataLinks() = default;

std::unique_ptr<detail::Transport> DataLinks::open(Process& process) {
  return std::make_unique<Transport>(*this, process);
}

std::vector<std::unique_ptr<detail::Transport>> DataLinks::connect(int processes) {
  std::vector<int> addresses(processes);
  for (int id = 0; id < processes; ++id) addresses[id] = static_cast<int>(ports_.size()) + id;
  std::vector<std::unique_ptr<detail::Transport>> transports;
  for (int id = 0; id < processes; ++id) {
    auto transport = std::make_unique<Transport>(*this, network_.process(id));
    transport->set_ports(id, addresses);
    transports.push_back(std::move(transport));
  }
  return transports;
}

}  // namespace dictcomm::sim
