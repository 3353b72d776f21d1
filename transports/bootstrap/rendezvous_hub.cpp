// Rank 0's side of the rendezvous: where it listens, and whom it admits.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <deque>
#include <set>
#include <system_error>

#include "base/rank_list.hpp"
#include "transports/bootstrap/host.hpp"
#include "transports/bootstrap/rendezvous.hpp"

namespace dictcomm::detail::rendezvous {
namespace {

using Clock = std::chrono::steady_clock;

// Connections that have not said hello. The oldest makes way for a new one; if it was a rank, it tries again.
constexpr std::size_t kMostStrangers = 64;
constexpr std::size_t kMostRefusalsShown = 4;

// Takes the same time wherever the tokens differ.
bool same_token(std::string_view a, std::string_view b) {
  int difference = a.size() != b.size() ? 1 : 0;
  for (std::size_t i = 0; i < std::min(a.size(), b.size()); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

// A scheduler may publish a host's name only some time after it has started the host's processes.
std::vector<SocketAddress> look_up(Meeting& meeting) {
  for (Dialler dialler;;) {
    try {
      return resolve(meeting.point);
    } catch (const Error& error) {
      const std::string text = fmt::format("rank 0 {}", error.what());
      if (!dialler.pause(meeting.deadline)) throw Error(Errc::bootstrap, text + ", within the connect timeout", {0});
      meeting.warn_if_due([&text]() -> const std::string& { return text; });
    }
  }
}

// Other hosts may resolve a name differently: to the same interface's address in the other family, or, where Debian
// maps a host's own name to 127.0.1.1, to any of its addresses. That opens loopback's port, so it takes a token.
std::vector<SocketAddress> other_meanings(const Meeting& meeting, const std::vector<SocketAddress>& resolved) {
  const auto is_resolved = [&](const std::string& text) {
    return std::ranges::any_of(resolved, [&](const SocketAddress& each) { return each.text() == text; });
  };
  if (meeting.point.is_local() || is_resolved(meeting.point.text())) return {};  // an address means only itself
  const bool anywhere = !meeting.token.empty() && is_resolved(fmt::format("127.0.1.1:{}", meeting.point.port));
  std::vector<InterfaceAddress> own = outside_addresses();
  std::set<std::string> named;
  for (auto& [interface, address] : own) {
    address = address.at_port(meeting.point.port);
    if (is_resolved(address.text())) named.insert(interface);
  }
  std::vector<SocketAddress> others;
  for (const auto& [interface, address] : own) {
    if ((anywhere || named.contains(interface)) && !is_resolved(address.text())) others.push_back(address);
  }
  return others;
}

[[noreturn]] void fail_to_listen(const std::vector<std::string>& failures, bool is_taken) {
  throw Error(Errc::bootstrap,
              fmt::format("rank 0 cannot listen on {}; set DICTCOMM_RENDEZVOUS to {}", fmt::join(failures, " or "),
                          is_taken ? "a port or name that nothing else uses, and start only one rank 0"
                                   : "an address of rank 0's host"),
              {0});
}

/// Where rank 0 listens: on the addresses that the meeting point can mean, and on others only by its leeway.
class Listeners {
 public:
  /// Waits, until the meeting's deadline, for the name to resolve. Throws `bootstrap`.
  explicit Listeners(Meeting& meeting) {
    std::vector<SocketAddress> addresses = look_up(meeting);
    for (const SocketAddress& other : other_meanings(meeting, addresses)) addresses.push_back(other);
    if (meeting.leeway.opens_after && std::ranges::all_of(addresses, &SocketAddress::is_loopback)) {
      opens_at_ = Clock::now() + *meeting.leeway.opens_after;
    }
    if (meeting.leeway.spare_port != 0) {
      try {
        lock_ = Socket::listen(resolve({"dictcomm-" + addresses.front().text()}).front());
      } catch (const std::system_error& error) {
        if (error.code() != std::errc::address_in_use) throw;
        fail_to_listen({addresses.front().text() + " (another rank 0 is waiting there)"}, true);
      }
    }
    std::vector<std::string> failures;
    bool is_taken = false;
    for (const std::uint16_t port : meeting.ports()) {
      port_ = port;
      is_taken = false;
      for (SocketAddress& address : addresses) {
        address = address.at_port(port);
        try {
          sockets_.push_back(Socket::listen(address));
        } catch (const std::system_error& error) {
          failures.push_back(fmt::format("{} ({})", address.text(), error.code().message()));
          is_taken = is_taken || error.code() == std::errc::address_in_use;
        }
      }
      // One taken address spoils the port: some ranks would reach whatever listens there.
      if (is_taken) sockets_.clear();
      if (!sockets_.empty()) return;
    }
    fail_to_listen(failures, is_taken);
  }

  const std::vector<Socket>& sockets() const { return sockets_; }
  std::uint16_t port() const { return port_; }
  /// When open_if_due() will add the host's other addresses.
  Clock::time_point opens_at() const { return opens_at_; }
  void open_if_due() {
    if (Clock::now() < opens_at_) return;
    opens_at_ = Clock::time_point::max();
    for (const InterfaceAddress& own : outside_addresses()) {
      try {
        sockets_.push_back(Socket::listen(own.address.at_port(port_)));
      } catch (const std::system_error&) {
        continue;  // should ranks stay away for it, the error lists where rank 0 did listen
      }
    }
  }
  void close() {
    sockets_.clear();
    lock_ = {};
    opens_at_ = Clock::time_point::max();
  }

 private:
  std::vector<Socket> sockets_;
  Socket lock_;  // keeps a second job with the same meeting point from taking its spare port
  std::uint16_t port_ = 0;
  Clock::time_point opens_at_ = Clock::time_point::max();
};

class Hub final : public Bootstrap {
 public:
  explicit Hub(Meeting meeting) : meeting_(std::move(meeting)), spokes_(meeting_.size), listeners_(meeting_) {
    while (admitted_ < size() - 1) {
      if (Clock::now() >= meeting_.deadline)
        fail(absentees(), "never arrived" + circumstances(" within the connect timeout"));
      meeting_.warn_if_due([this] { return "still waiting for " + rank_list(absentees()) + circumstances(""); });
      listeners_.open_if_due();
      serve();
    }
    listeners_.close();
    strangers_.clear();
    meeting_.warn_at = Clock::time_point::max();
    send_to_all(Parts{});
  }

  int rank() const override { return 0; }
  int size() const override { return meeting_.size; }
  std::optional<SocketAddress> local_address() const override {
    return spokes_.back() ? std::optional(spokes_.back().local_address()) : std::nullopt;
  }

  std::vector<Bytes> all_gather(std::span<const std::byte> mine) override {
    if (Clock::now() >= meeting_.deadline) fail({0}, "was still starting up at the connect timeout");
    Message all = Parts{std::vector<Bytes>(spokes_.size())};
    std::vector<Bytes>& parts = std::get<Parts>(all).parts;
    parts[0].assign(mine.begin(), mine.end());
    std::vector<int> awaited;
    for (int rank = 1; rank < size(); ++rank) awaited.push_back(rank);
    while (!awaited.empty()) {
      if (Clock::now() >= meeting_.deadline) fail(awaited, "arrived, but then fell silent until the connect timeout");
      serve();
      std::erase_if(awaited, [&](int rank) { return take_part(rank, parts[rank]); });
    }
    send_to_all(all);
    return std::move(parts);
  }

 private:
  // Sleeps until something happens on a socket, or until the deadline, and deals with it.
  void serve() {
    std::vector<pollfd> entries;
    entries.reserve(spokes_.size() + strangers_.size() + listeners_.sockets().size());
    for (const Socket& link : spokes_) {
      if (link) entries.push_back(link.interest());  // poll refuses more entries than a process may have descriptors
    }
    for (const Socket& link : strangers_) entries.push_back(link.interest());
    for (const Socket& listener : listeners_.sockets()) entries.push_back(listener.interest());
    if (!poll_until(entries, std::min({meeting_.deadline, meeting_.warn_at, listeners_.opens_at()}))) return;

    auto entry = entries.begin();
    for (int rank = 1; rank < size(); ++rank) {
      Socket& link = spokes_[rank];
      if (link && (entry++)->revents != 0 && !link.exchange()) fail({rank}, "left during start-up");
    }
    for (Socket& link : strangers_) {
      if ((entry++)->revents != 0) hear(link);
    }
    std::erase_if(strangers_, [](const Socket& link) { return !link; });
    for (const Socket& listener : listeners_.sockets()) {
      if ((entry++)->revents != 0) accept(listener);
    }
  }

  void accept(const Socket& listener) {
    try {
      Socket link = listener.accept();
      if (!link) return;
      if (link.peer_is_another_user()) return refuse(link, "it belongs to another user");
      strangers_.push_back(std::move(link));
      if (strangers_.size() > kMostStrangers) strangers_.pop_front();
    } catch (const std::system_error& error) {
      if (strangers_.empty()) fail({0}, fmt::format("cannot accept a connection: {}", error.code().message()));
      strangers_.pop_front();  // frees a descriptor for the next try
    }
  }

  // Leaves `link` empty unless its Hello is still incomplete.
  void hear(Socket& link) {
    if (!link.exchange()) {
      link = {};
      return;
    }
    std::optional<Message> message;
    try {
      message = link.take(take_greeting);
    } catch (const Error& error) {
      return refuse(link, error.what());
    }
    if (!message) return;
    const Hello* hello = std::get_if<Hello>(&*message);
    if (hello == nullptr) return refuse(link, "it did not begin with a greeting");
    if (hello->spare_for != meeting_.spare_for(listeners_.port())) {
      link = {};  // with no refusal, since a rank of another job may yet find its own rank 0 at its other port
      return;
    }
    if (const std::string reason = objection(*hello); !reason.empty()) return refuse(link, reason);

    // The first rank to run out of time ends the meeting. Ending it from here lets all learn who was missing.
    const auto now = Clock::now();
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(meeting_.deadline - now).count();
    if (std::cmp_less(hello->patience_ms, left))
      meeting_.deadline = now + std::chrono::milliseconds(hello->patience_ms);
    link.send(encode_message(Admitted{}), now);  // if the rank has gone, the next poll says so
    spokes_[hello->rank] = std::move(link);
    ++admitted_;
  }

  std::string objection(const Hello& hello) {
    if (!same_token(hello.token, meeting_.token)) {
      return "its token is not rank 0's, so it belongs to another job or DICTCOMM_TOKEN differs";
    }
    if (hello.size != size()) return fmt::format("its world size is {} but rank 0's is {}", hello.size, size());
    if (hello.rank >= size()) return fmt::format("there is no rank {} in a world of {}", hello.rank, size());
    if (hello.rank == 0 || spokes_[hello.rank]) {
      return fmt::format("another process has already joined as rank {}", hello.rank);
    }
    return {};
  }

  void refuse(Socket& link, const std::string& reason) {
    link.send(encode_message(Failure{.text = reason}), Clock::now());
    link = {};
    if (refusals_.size() < kMostRefusalsShown) refusals_.insert(reason);
  }

  bool take_part(int rank, Bytes& part) {
    std::optional<Message> message;
    try {
      message = spokes_[rank].take(take_message);
    } catch (const Error& error) {
      fail({rank}, fmt::format("cannot be understood: {}", error.what()));
    }
    if (!message) return false;
    Parts* sent = std::get_if<Parts>(&*message);
    if (sent == nullptr || sent->parts.size() != 1) fail({rank}, "sent a message out of turn");
    part = std::move(sent->parts[0]);
    return true;
  }

  void send_to_all(const Message& message) {
    const Bytes bytes = encode_message(message);
    for (int rank = 1; rank < size(); ++rank) {
      if (spokes_[rank].send(bytes, meeting_.deadline)) continue;
      spokes_[rank] = {};  // nothing can follow half a message
      fail({rank}, Clock::now() < meeting_.deadline ? "left during start-up" : "stopped reading during start-up");
    }
  }

  std::vector<int> absentees() {
    std::vector<int> absent;
    for (int rank = 1; rank < size(); ++rank) {
      if (!spokes_[rank]) absent.push_back(rank);
    }
    return absent;
  }

  std::string circumstances(std::string_view when) const {
    std::vector<std::string> addresses;
    addresses.reserve(listeners_.sockets().size());
    for (const Socket& listener : listeners_.sockets()) addresses.push_back(listener.local_address().text());
    std::string text = fmt::format(" at {}{}", fmt::join(addresses, " or "), when);
    for (const std::string& reason : refusals_) text += "; rank 0 refused a connection because " + reason;
    return text;
  }

  [[noreturn]] void fail(const std::vector<int>& ranks, const std::string& what_they_did) {
    const std::string text = rank_list(ranks) + " " + what_they_did;
    const Bytes bytes = encode_message(Failure{ranks, text});
    listeners_.close();  // first, or a rank that tries again at once would find this meeting
    for (Socket& link : spokes_) {
      if (link) link.send(bytes, Clock::now());
      link = {};
    }
    throw Error(Errc::bootstrap, text, ranks);
  }

  Meeting meeting_;
  std::vector<Socket> spokes_;  // by rank; the first stays empty
  int admitted_ = 0;
  Listeners listeners_;
  std::deque<Socket> strangers_;
  std::set<std::string> refusals_;
};

}  // namespace

std::unique_ptr<Bootstrap> host(const Meeting& meeting) { return std::make_unique<Hub>(meeting); }

}  // namespace dictcomm::detail::rendezvous
