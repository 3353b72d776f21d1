#include "tests/simulator/control_links.hpp"

#include <algorithm>
#include <utility>

namespace dictcomm::sim {

using namespace std::chrono_literals;
namespace control = detail::control;
using Shared = std::shared_ptr<const control::Message>;

struct ControlLinks::Listener {
  Process& process;
  Detector* detector;  // null once it is closed
  std::mutex mutex{};
};

/// One end of a link.
struct ControlLinks::Socket {
  Detector* owner;  // null once it is closed
  int peer;
  Wire wire;
  Socket* other_end = nullptr;
  bool is_closing = false;       // its end is no death
  bool is_reset = false;         // what it has sent and has not arrived is lost
  std::vector<Shared> unread{};  // while its process is stopped
};

class ControlLinks::Detector final : public detail::FailureDetector {
 public:
  Detector(ControlLinks& links, Process& process, int rank, const detail::RankNames& names, Timeout heartbeat_timeout)
      : FailureDetector(rank, names, heartbeat_timeout, process,
                        links.listeners_.emplace_back(new Listener{process, this})->mutex),
        links_(links),
        network_(links.network_),
        scheduler_(network_.scheduler()),
        address_(static_cast<int>(links.listeners_.size()) - 1),
        listener_(*links.listeners_.back()) {
    process.at_death([&listener = listener_] {
      if (listener.detector != nullptr) listener.detector->close_all();
    });
  }
  ~Detector() override { say_goodbye(); }

  /// Gives the peer that was not there, if any. Of one beyond a cut, nothing can be told.
  std::optional<int> link_up(std::vector<int> addresses) {
    addresses_ = std::move(addresses);
    for (const int peer : first_links()) {
      if (!link_to(peer) && !network_.is_cut(listener_.process, listener_of(peer).process)) return peer;
    }
    return std::nullopt;
  }

  void start() {
    set_linked();
    keep_beating(listener_, scheduler_);
  }

  std::unique_ptr<FailureDetector> branch(const detail::Roster& roster) const override {
    auto child =
        std::make_unique<Detector>(links_, listener_.process, roster.rank, roster.names, roster.heartbeat_timeout);
    try {
      std::vector<int> addresses;
      for (const Bytes& address : roster.all_gather(std::as_bytes(std::span(&child->address_, 1))))
        addresses.push_back(detail::ByteReader(address).get<int>());
      const std::optional<int> gone = child->link_up(std::move(addresses));
      roster.all_gather(Bytes(1));
      if (gone) throw Error(Errc::peer_failed, roster.names({*gone}) + " has gone", {*gone});
    } catch (const Error& error) {
      child->leave(error);
      throw;
    }
    child->start();
    return child;
  }

  void leave(const Error& why) noexcept override {
    if (std::exchange(is_leaving_, true)) return;
    Lock held = lock();
    announce_leaving(held, why);
    for (const Time until = scheduler_.now() + 250ms; !sockets_.empty() && scheduler_.now() < until;) wait(held, until);
    close_all();
    while (is_calling_rolls_) wait(held, kNever);
  }

 private:
  Listener& listener_of(int peer) const { return *links_.listeners_[addresses_[peer]]; }

  static void keep_beating(Listener& listener, Scheduler& scheduler) {
    if (listener.detector == nullptr) return;
    const Time next = listener.process.is_stopped() ? listener.process.stopped_until() : listener.detector->beat();
    scheduler.at(next, [&listener, &scheduler] { keep_beating(listener, scheduler); });
  }

  bool link_to(int peer) {
    Detector* const theirs = listener_of(peer).detector;
    if (theirs == nullptr || listener_.detector == nullptr) return false;
    Socket& near = open(peer, theirs->listener_.process);
    Socket& far = theirs->open(id(), listener_.process);
    near.other_end = &far;
    far.other_end = &near;
    for (Socket* socket : {&near, &far}) {
      for (const control::Message& message : socket->owner->news(socket->peer)) post(*socket, shared(message));
    }
    return true;
  }

  Socket& open(int peer, const Process& process) {
    links_.sockets_.push_back(std::make_unique<Socket>(Socket{this, peer, {&listener_.process, &process}}));
    return *sockets_.emplace_back(links_.sockets_.back().get());
  }

  static Shared shared(const control::Message& message) { return std::make_shared<const control::Message>(message); }

  void post(Socket& socket, const Shared& message) {
    network_.carry(socket.wire, message->index(), [&socket, message] {
      if (!socket.is_reset) receive(*socket.other_end, message);
    });
  }

  void close(Socket& socket) {
    socket.owner = nullptr;
    socket.is_reset = network_.drops_last_words(socket.wire);
    std::erase(sockets_, &socket);
    notify();
    network_.carry(socket.wire, 0, [&end = *socket.other_end] { receive(end, nullptr); });
  }

  /// Null is the end of the link.
  static void receive(Socket& socket, const Shared& message) {
    socket.unread.push_back(message);
    if (socket.unread.size() == 1) read(socket);
  }

  static void read(Socket& socket) {
    if (socket.owner != nullptr && socket.wire.from->is_stopped())
      return socket.owner->scheduler_.at(socket.wire.from->stopped_until(), [&socket] { read(socket); });
    for (const Shared& message : std::exchange(socket.unread, {})) {
      Detector* const owner = socket.owner;
      if (owner == nullptr) return;
      if (message && socket.other_end->is_reset) continue;
      if ((!message || !owner->hear(socket.peer, *message)) && socket.owner != nullptr) owner->close(socket);
      if (!message && !socket.is_closing) owner->lose_link(socket.peer, "");
    }
  }

  void close_all() {
    listener_.detector = nullptr;
    while (!sockets_.empty()) close(*sockets_.back());
  }

  void send(const control::Message& message, const Choice& is_for) override {
    if (links_.observer_) links_.observer_(message);
    const Shared one = shared(message);
    for (Socket* socket : sockets_) {
      if (!socket->is_closing && is_for(socket->peer)) post(*socket, one);
    }
  }

  void hang_up(const Choice& is_for, bool at_once) override {
    for (Socket* socket : std::vector(sockets_)) {
      if (is_for(socket->peer)) at_once ? close(*socket) : void(socket->is_closing = true);
    }
  }

  bool has_link_to(int peer) const override {
    return std::ranges::any_of(sockets_,
                               [peer](const Socket* socket) { return socket->peer == peer && !socket->is_closing; });
  }

  Reply dial(Lock& lock, int peer, std::chrono::milliseconds patience) override {
    const Listener& theirs = listener_of(peer);
    const bool is_in_vain = listener_.detector == nullptr || network_.is_cut(listener_.process, theirs.process) ||
                            (theirs.detector != nullptr && theirs.process.is_stopped());
    lock.unlock();
    scheduler_.sleep(is_in_vain ? patience : network_.delay() + network_.delay());
    await_end_of_stop();
    lock.lock();
    return is_in_vain || listener_.detector == nullptr ? Reply::none : link_to(peer) ? Reply::linked : Reply::gone;
  }

  void leave_word(Lock& /*lock*/, int peer, const std::vector<control::Message>& messages,
                  std::chrono::milliseconds /*patience*/) override {
    if (network_.is_cut(listener_.process, listener_of(peer).process) || !link_to(peer)) return;
    for (const control::Message& message : messages) post(*sockets_.back(), shared(message));
  }

  bool start_calling_rolls() override {
    is_calling_rolls_ = true;
    scheduler_.spawn([this] {
      call_roll();
      is_calling_rolls_ = false;
      notify();
    });
    return true;
  }

  void wait(Lock& lock, Time until) override {
    lock.unlock();
    scheduler_.wait(awaiting_news_, until);
    await_end_of_stop();
    lock.lock();
  }
  void await_end_of_stop() {
    while (listener_.process.is_stopped()) scheduler_.sleep(listener_.process.stopped_until() - now());
  }
  void notify() override { scheduler_.notify(awaiting_news_); }
  void catch_up(Lock& /*lock*/) override {
    for (Socket* socket : std::vector(sockets_)) read(*socket);
  }

  ControlLinks& links_;
  Network& network_;
  Scheduler& scheduler_;
  const int address_;
  Listener& listener_;
  std::vector<int> addresses_;
  std::vector<Socket*> sockets_;  // those that are open
  Scheduler::Waiters awaiting_news_;
  bool is_calling_rolls_ = false;
  bool is_leaving_ = false;
};

ControlLinks::ControlLinks(Network& network) : network_(network) {}
ControlLinks::~ControlLinks() = default;

std::vector<std::unique_ptr<detail::FailureDetector>> ControlLinks::connect(const detail::RankNames& names,
                                                                            Timeout heartbeat_timeout) {
  std::vector<int> addresses;
  std::vector<std::unique_ptr<detail::FailureDetector>> detectors;
  for (int id = 0; id < names.size(); ++id) {
    addresses.push_back(static_cast<int>(listeners_.size()));
    detectors.push_back(std::make_unique<Detector>(*this, network_.process(id), id, names, heartbeat_timeout));
  }
  for (const int address : addresses) listeners_[address]->detector->link_up(addresses);
  for (const int address : addresses) listeners_[address]->detector->start();
  return detectors;
}

}  // namespace dictcomm::sim
