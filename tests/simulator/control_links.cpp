#include "tests/simulator/control_links.hpp"

#include <algorithm>
#include <utility>

namespace dictcomm::sim {

using namespace std::chrono_literals;
namespace control = detail::control;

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
};

class ControlLinks::Detector final : public detail::FailureDetector {
 public:
  Detector(ControlLinks& links, Process& process, int rank, const detail::RankNames& names)
      : FailureDetector(rank, names, process, links.listeners_.emplace_back(new Listener{process, this})->mutex),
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
  using FailureDetector::set_linked;

  std::unique_ptr<FailureDetector> branch(const detail::Roster& roster) const override {
    auto child = std::make_unique<Detector>(links_, listener_.process, roster.rank, roster.names);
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
    child->set_linked();
    return child;
  }

  void leave(const Error& why) noexcept override {
    if (std::exchange(is_leaving_, true)) return;
    Lock held = lock();
    announce_leaving(held, why);
    for (const Time until = scheduler_.now() + 250ms; !sockets_.empty() && scheduler_.now() < until;) wait(held, until);
    close_all();
    while (is_calling_roll_) wait(held, kNever);
  }

 private:
  Listener& listener_of(int peer) const { return *links_.listeners_[addresses_[peer]]; }

  bool link_to(int peer) {
    Detector* const theirs = listener_of(peer).detector;
    if (theirs == nullptr || listener_.detector == nullptr) return false;
    Socket& near = open(peer, theirs->listener_.process);
    Socket& far = theirs->open(rank(), listener_.process);
    near.other_end = &far;
    far.other_end = &near;
    for (Socket* socket : {&near, &far}) {
      for (const control::Message& message : socket->owner->news()) send(*socket, message);
    }
    return true;
  }

  Socket& open(int peer, const Process& process) {
    links_.sockets_.push_back(std::make_unique<Socket>(Socket{this, peer, {&listener_.process, &process}}));
    return *sockets_.emplace_back(links_.sockets_.back().get());
  }

  void send(Socket& socket, const control::Message& message) {
    network_.carry(socket.wire, message.index(), [&end = *socket.other_end, message] {
      if (end.owner != nullptr && !end.owner->hear(end.peer, message)) end.owner->close(end);
    });
  }

  void close(Socket& socket) {
    socket.owner = nullptr;
    std::erase(sockets_, &socket);
    notify();
    network_.carry(socket.wire, 0, [&end = *socket.other_end] {
      Detector* const owner = end.owner;
      if (owner == nullptr) return;
      owner->close(end);
      owner->spread(control::Death{end.peer, ""});
    });
  }

  void close_all() {
    listener_.detector = nullptr;
    while (!sockets_.empty()) close(*sockets_.back());
  }

  void send_to_neighbours(const control::Message& message) override {
    for (Socket* socket : sockets_) send(*socket, message);
  }

  bool has_link_to(int peer) const override {
    return std::ranges::any_of(sockets_, [peer](const Socket* socket) { return socket->peer == peer; });
  }

  Reply dial(Lock& lock, int peer, std::chrono::milliseconds patience) override {
    const bool is_in_vain =
        listener_.detector == nullptr || network_.is_cut(listener_.process, listener_of(peer).process);
    lock.unlock();
    scheduler_.sleep(is_in_vain ? patience : network_.delay() + network_.delay());
    lock.lock();
    return is_in_vain ? Reply::none : link_to(peer) ? Reply::linked : Reply::gone;
  }

  void leave_word(Lock& /*lock*/, int peer, const std::vector<control::Message>& messages,
                  std::chrono::milliseconds /*patience*/) override {
    if (network_.is_cut(listener_.process, listener_of(peer).process) || !link_to(peer)) return;
    for (const control::Message& message : messages) send(*sockets_.back(), message);
  }

  bool start_roll_call() override {
    is_calling_roll_ = true;
    scheduler_.spawn([this] {
      call_roll();
      is_calling_roll_ = false;
      notify();
    });
    return true;
  }

  void wait(Lock& lock, Time until) override {
    lock.unlock();
    scheduler_.wait(awaiting_news_, until);
    lock.lock();
  }
  void notify() override { scheduler_.notify(awaiting_news_); }
  void catch_up(Lock& /*lock*/) override {}  // a message is heard as it arrives

  ControlLinks& links_;
  Network& network_;
  Scheduler& scheduler_;
  const int address_;
  Listener& listener_;
  std::vector<int> addresses_;
  std::vector<Socket*> sockets_;  // those that are open
  Scheduler::Waiters awaiting_news_;
  bool is_calling_roll_ = false;
  bool is_leaving_ = false;
};

ControlLinks::ControlLinks(Network& network) : network_(network) {}
ControlLinks::~ControlLinks() = default;

std::vector<std::unique_ptr<detail::FailureDetector>> ControlLinks::connect(const detail::RankNames& names) {
  std::vector<int> addresses;
  std::vector<std::unique_ptr<detail::FailureDetector>> detectors;
  for (int id = 0; id < names.size(); ++id) {
    addresses.push_back(static_cast<int>(listeners_.size()));
    detectors.push_back(std::make_unique<Detector>(*this, network_.process(id), id, names));
  }
  for (const int address : addresses) {
    listeners_[address]->detector->link_up(addresses);
    listeners_[address]->detector->set_linked();
  }
  return detectors;
}

}  // namespace dictcomm::sim
