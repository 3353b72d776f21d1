#include "transports/membership/socket_detector.hpp"

#include <fmt/format.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <system_error>
#include <thread>

#include "transports/membership/link.hpp"

namespace dictcomm::detail {
namespace {

using namespace std::chrono_literals;
using control::Message;
using std::chrono::milliseconds;

constexpr auto kHelloLimit = 30s;
constexpr std::size_t kMostStrangers = 64;
constexpr auto kLinger = 250ms;  // closing a TCP socket that has unread bytes can destroy those in flight
constexpr auto kDialPause = 300ms;
constexpr milliseconds kLongestDial = 8s;
constexpr auto kAcceptPause = 100ms;

class SocketDetector;

/// All the detectors of this process, and the one lock that they share: they are idle nearly always, and a fork must
/// find them all at rest.
struct Detectors {
  static Detectors& get() {
    static Detectors* const detectors = [] {
      pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); }, [] { get().forget_in_child(); });
      std::atexit([] { get().say_goodbye(); });
      return new Detectors;
    }();
    return *detectors;
  }
  void forget_in_child();
  void say_goodbye();

  std::mutex mutex;
  std::vector<SocketDetector*> all;
};

class SocketDetector final : public FailureDetector {
 public:
  SocketDetector(const Roster& roster, const std::optional<SocketAddress>& likely)
      : FailureDetector(roster.rank, roster.names, roster.heartbeat_timeout, real_time(), Detectors::get().mutex),
        hosts_(roster.hosts),
        likely_(likely),
        listener_(std::ranges::count(hosts_, hosts_[0]) == std::ssize(hosts_)),
        wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!wakeup_) throw std::system_error(errno, std::generic_category(), "eventfd");
    contacts_ = roster.all_gather(write_contact(listener_.contact(likely)));
    {
      const Lock held = lock();
      const SignalsBlocked blocked;
      thread_ = std::thread([this] { serve(); });
      Detectors::get().all.push_back(this);
    }
    try {
      link_up(roster);
    } catch (const Error& error) {
      leave(error);
      throw;
    } catch (const std::exception& error) {
      leave(Error(Errc::peer_failed, fmt::format("{} failed: {}", names()({id()}), error.what()), {id()}));
      throw;
    }
  }

  ~SocketDetector() override {
    say_goodbye();
    while (is_exiting_) std::this_thread::sleep_for(1ms);  // as long as each detector takes to leave
  }

  std::unique_ptr<FailureDetector> branch(const Roster& roster) const override {
    return make_socket_detector(roster, likely_);
  }

  void leave(const Error& why) noexcept override {
    std::call_once(leaving_, [&] {
      Lock held = lock();
      announce_leaving(held, why);
      leaving_by_ = now() + kLinger;
      wake();
      held.unlock();
      thread_.join();
      if (roll_thread_.joinable()) roll_thread_.join();
      held.lock();
      std::erase(Detectors::get().all, this);
      close_sockets();
    });
  }

 private:
  friend Detectors;
  enum class State {
    greeting,
    open,     // welcomed on both sides, so that its end is a death
    closing,  // until the other side has heard so
    closed
  };
  struct Neighbour {
    control::Link link;
    int rank = -1;  // its id; unknown until its hello
    State state = State::greeting;
    Time since = real_time().now();
  };

  void link_up(const Roster& roster) {
    std::optional<Error> gone;
    Lock held = lock();
    const std::vector<int> peers = first_links();
    held.unlock();
    try {
      for (const int peer : peers) link_to(peer, roster.deadline);
    } catch (const Error& error) {
      if (error.code() == Errc::bootstrap || has_failure()) throw;
      gone = error;
    }
    // A peer that is gone may only have left because of another. Until all links stand, the bootstrap alone knows.
    try {
      roster.all_gather(Bytes(1));
    } catch (const Error&) {
      if (!has_failure()) throw;
      throw failure();
    }
    if (gone) throw Error(*gone);
    held.lock();
    set_linked();
    wake();  // for the first beat
  }

  void link_to(int peer, Time deadline) {
    for (milliseconds patience = 1s;; patience = std::min(2 * patience, kLongestDial)) {
      const Time start = now();
      control::Dialled dialled =
          try_once(peer, std::clamp(std::chrono::ceil<milliseconds>(deadline - start), 100ms, patience));
      if (dialled.link) {
        const Lock held = lock();
        return adopt(peer, std::move(dialled));
      }
      if (!dialled.is_gone) std::this_thread::sleep_until(start + kDialPause);
      if (has_failure()) throw failure();
      const std::string name = names()({peer});
      if (dialled.is_gone) {
        throw Error(Errc::peer_failed, fmt::format("{} has gone, or cannot be reached; tried {}", name, dialled.tried),
                    {peer});
      }
      // The peer was listening before it gave its addresses, so an address that stays dead for this long leads nowhere.
      if (now() >= deadline || (hosts_[peer] != hosts_[id()] && patience == kLongestDial)) {
        throw Error(Errc::bootstrap,
                    fmt::format("{} cannot reach {}; it tried {}", names()({id()}), name, dialled.tried), {peer});
      }
    }
  }

  control::Dialled try_once(int peer, milliseconds patience) const {
    return control::dial(read_contact(contacts_[peer]), hosts_[peer] == hosts_[id()], id(), names().size(), patience);
  }

  void serve() {
    Lock held = lock();
    while (!leaving_by_ || (now() < *leaving_by_ && !neighbours_.empty())) {
      Time until = std::min(beat(), leaving_by_.value_or(now() + kHelloLimit));
      if (!is_accepting()) until = std::min(until, accept_at_);
      std::vector<pollfd> interests{{wakeup_.get(), POLLIN, 0}};
      for (const Neighbour& neighbour : neighbours_) interests.push_back(neighbour.link.interest());
      const std::size_t polled = neighbours_.size();
      add_listeners(interests);
      held.unlock();
      try {
        poll_until(interests, until);
      } catch (const std::system_error&) {
        std::this_thread::sleep_for(10ms);  // out of memory for now
      }
      held.lock();

      eventfd_t ignored = 0;
      eventfd_read(wakeup_.get(), &ignored);
      // Other threads only append, so the first `polled` are those that were polled. Ends come last: a notice that is
      // waiting on another link may be the cause of one.
      std::vector<std::list<Neighbour>::iterator> ended;
      auto neighbour = neighbours_.begin();
      for (std::size_t i = 1; i <= polled; ++i, ++neighbour) {
        const bool is_silent = neighbour->state == State::greeting && now() - neighbour->since > kHelloLimit;
        if (is_silent || neighbour->state == State::closed || (interests[i].revents != 0 && !read(*neighbour)))
          ended.push_back(neighbour);
      }
      for (const auto gone : ended) {
        if (std::exchange(gone->state, State::closed) == State::open)
          lose_link(gone->rank, gone->link.process().fate());
        neighbours_.erase(gone);
      }
      if (is_accepting()) accept_links();
    }
  }

  // All from here on runs under the lock.

  bool is_accepting() const { return now() >= accept_at_; }

  void add_listeners(std::vector<pollfd>& interests) {
    if (!is_accepting()) return;
    for (const Socket& socket : listener_.sockets()) interests.push_back(socket.interest());
  }

  void accept_links() {
    try {
      for (const Socket& listening : listener_.sockets()) {
        Socket socket = listening.accept();
        if (!socket || socket.peer_is_another_user()) continue;
        const auto is_stranger = [](const Neighbour& neighbour) { return neighbour.rank < 0; };
        if (std::ranges::count_if(neighbours_, is_stranger) == kMostStrangers)
          neighbours_.erase(std::ranges::find_if(neighbours_, is_stranger));
        neighbours_.push_back({control::Link(std::move(socket))});
      }
    } catch (const std::system_error& error) {
      accept_at_ = now() + kAcceptPause;
      if (is_linked()) return;  // it goes on listening, as a refusal would prove that this rank is gone
      listener_.sockets().clear();
      const std::string why = fmt::format("{} cannot accept a connection: {}", names()({id()}), error.what());
      spread(control::Notice{0, 0, Errc::bootstrap, {id()}, why});
    }
  }

  void adopt(int peer, control::Dialled dialled) {
    Neighbour& neighbour = neighbours_.emplace_back(Neighbour{std::move(*dialled.link), peer});
    open(neighbour);
    handle(neighbour, dialled.received);
    wake();
  }

  void open(Neighbour& neighbour) {
    neighbour.state = State::open;
    for (const Message& message : news(neighbour.rank)) neighbour.link.send(message);
  }

  /// False if the link is to be closed.
  bool read(Neighbour& neighbour) {
    std::vector<Message> messages;
    const bool is_connected = neighbour.link.exchange(messages, names().size());
    handle(neighbour, messages);
    return is_connected && neighbour.state != State::closed;
  }

  void handle(Neighbour& neighbour, const std::vector<Message>& messages) {
    for (const Message& message : messages) {
      if (neighbour.state == State::closed) return;
      const bool stays = neighbour.state == State::greeting ? greet(neighbour, message) : hear(neighbour.rank, message);
      if (!stays) neighbour.state = State::closed;
    }
  }

  bool greet(Neighbour& neighbour, const Message& message) {
    if (neighbour.rank >= 0) {
      if (std::holds_alternative<control::Welcome>(message)) open(neighbour);
      return neighbour.state == State::open;
    }
    const auto* hello = std::get_if<control::Hello>(&message);
    if (hello == nullptr || hello->secret != listener_.secret()) return false;
    neighbour.rank = hello->from;
    neighbour.link.send(control::Welcome{});
    return true;
  }

  void close_sockets() {
    neighbours_.clear();
    listener_.sockets().clear();
  }

  void wake() const { eventfd_write(wakeup_.get(), 1); }

  void send(const Message& message, const Choice& is_for) override {
    for (Neighbour& neighbour : neighbours_) {
      if (neighbour.state != State::open || !is_for(neighbour.rank)) continue;
      neighbour.link.send(message);
      if ((neighbour.link.interest().events & POLLOUT) != 0) wake();  // for what the socket has not taken at once
    }
  }

  void hang_up(const Choice& is_for, bool at_once) override {
    for (Neighbour& neighbour : neighbours_) {
      const bool is_in_use = neighbour.state == State::open || neighbour.state == State::closing;
      if (is_in_use && is_for(neighbour.rank)) neighbour.state = at_once ? State::closed : State::closing;
    }
    wake();
  }

  bool has_link_to(int peer) const override {
    return std::ranges::any_of(neighbours_,
                               [peer](const auto& each) { return each.state == State::open && each.rank == peer; });
  }

  Reply dial(Lock& lock, int peer, milliseconds patience) override {
    lock.unlock();
    control::Dialled dialled = try_once(peer, patience);
    lock.lock();
    if (!dialled.link) return dialled.is_gone ? Reply::gone : Reply::none;
    adopt(peer, std::move(dialled));
    return Reply::linked;
  }

  void leave_word(Lock& lock, int peer, const std::vector<Message>& messages, milliseconds patience) override {
    lock.unlock();
    control::leave_word(read_contact(contacts_[peer]), hosts_[peer] == hosts_[id()], id(), messages, patience);
    lock.lock();
  }

  bool start_calling_rolls() override {
    try {
      const SignalsBlocked blocked;
      roll_thread_ = std::thread([this] { call_roll(); });
      return true;
    } catch (const std::system_error&) {
      return false;
    }
  }

  void wait(Lock& lock, Time until) override { has_news_.wait_until(lock, until); }
  void notify() override { has_news_.notify_all(); }

  // After a stop, the caller may run before the thread that reads the news does.
  void catch_up(Lock& lock) override {
    for (const Time until = now() + kLinger; now() < until; lock.lock()) {
      std::vector<pollfd> unread;
      for (const Neighbour& neighbour : neighbours_) unread.push_back({neighbour.link.interest().fd, POLLIN, 0});
      add_listeners(unread);
      if (poll(unread.data(), unread.size(), 0) == 0) return;
      lock.unlock();
      std::this_thread::sleep_for(50us);
    }
  }

  const std::vector<int> hosts_;
  const std::optional<SocketAddress> likely_;
  std::vector<Bytes> contacts_;  // fixed before any thread starts
  Listener listener_;
  FileDescriptor wakeup_;
  std::atomic<bool> is_exiting_ = false;  // exit() is using this object, perhaps on another thread
  std::once_flag leaving_;
  std::list<Neighbour> neighbours_;
  std::optional<Time> leaving_by_;
  Time accept_at_{};
  std::condition_variable has_news_;
  std::thread roll_thread_;  // dialling blocks, and two ranks that dial each other must both go on answering
  std::thread thread_;
};

/// A child that kept its copies of the sockets would hide its parent's death.
void Detectors::forget_in_child() {
  for (SocketDetector* detector : std::exchange(all, {})) detector->close_sockets();
  mutex.unlock();
}

void Detectors::say_goodbye() {
  std::unique_lock lock(mutex);
  const std::vector<SocketDetector*> left = all;
  for (SocketDetector* detector : left) detector->is_exiting_ = true;
  lock.unlock();
  for (SocketDetector* detector : left) {
    detector->say_goodbye();
    detector->is_exiting_ = false;
  }
}

}  // namespace

std::unique_ptr<FailureDetector> make_socket_detector(const Roster& roster,
                                                      const std::optional<SocketAddress>& likely) {
  try {
    return std::make_unique<SocketDetector>(roster, likely);
  } catch (const std::system_error& error) {
    throw Error(Errc::bootstrap, roster.names({roster.rank}) + " cannot open its control sockets: " + error.what(),
                {roster.rank});
  }
}

}  // namespace dictcomm::detail
