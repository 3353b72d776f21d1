// Rank 0's side of the rendezvous: it admits the ranks, and collects their parts.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/rank_list.hpp"
#include "transports/bootstrap/rendezvous_listeners.hpp"
#include "transports/bootstrap/rendezvous_node.hpp"
#include "transports/bootstrap/seating.hpp"
#include "transports/bootstrap/table.hpp"

namespace dictcomm::detail::rendezvous {
namespace {

// Beyond these, callers wait in the listener's queue.
constexpr std::size_t kMostOnTheirWay = 64;
constexpr int kAbsent = -1;

class Hub final : public Node {
 public:
  explicit Hub(const Meeting& meeting)
      : Node(meeting, meeting.token), parents_(meeting.size, kAbsent), listeners_(meeting_) {
    parents_[0] = 0;
    while (admitted_ < size() - 1 || !on_their_way_.empty()) {
      if (Clock::now() >= meeting_.deadline) fail_to_meet();
      meeting_.warn_if_due([this] { return "still waiting for " + rank_list(absentees()) + circumstances(""); });
      listeners_.open_if_due();
      serve_callers();
    }
    listeners_.close();
    turn_strangers_away();
    send_to_children(Part{});
  }

  std::optional<SocketAddress> local_address() const override { return local_address_; }

  std::vector<Bytes> all_gather(std::span<const std::byte> mine) override {
    if (Clock::now() >= meeting_.deadline) fail({0}, "was still starting up at the connect timeout");
    std::vector<Bytes> parts(size());
    std::vector<bool> has_come(size());
    parts[0].assign(mine.begin(), mine.end());
    has_come[0] = true;
    for (int awaited = size() - 1; (awaited -= take_parts(parts, has_come)) != 0;) {
      if (Clock::now() >= meeting_.deadline) fail_to_gather(has_come);
      Watch watch;
      serve({}, watch, meeting_.deadline);
    }
    send_to_children(Part{0, pack_table(parts)});
    return parts;
  }

 private:
  void serve_callers() {
    Watch watch;
    for (const auto& [rank, link] : on_their_way_) watch.add(link);
    serve(on_their_way_.size() < kMostOnTheirWay ? listeners_.sockets() : std::span<const Socket>(), watch,
          std::min({meeting_.deadline, meeting_.warn_at, listeners_.opens_at()}));
    for (auto& [child, link] : children_) {
      if (take_from(child, link)) fail({child}, "sent a message out of turn");
    }
    for (auto entry = on_their_way_.begin(); entry != on_their_way_.end();) {
      auto& [rank, link] = *entry;
      const bool is_open = !watch.is_ready(link) || link.exchange();
      const std::optional<Message> message = take_from(rank, link);
      if (message ? !std::holds_alternative<Admitted>(*message) : !is_open)
        fail({rank}, message ? "sent a message out of turn" : "left during start-up");
      entry = message ? on_their_way_.erase(entry) : std::next(entry);
    }
  }

  bool is_expected(const Hello& hello) const override {
    return hello.spare_for == meeting_.spare_for(listeners_.port());
  }
  bool has(int rank) const override { return parents_[rank] != kAbsent; }

  void admit(const Hello& hello, Socket& link) override {
    Seating::Parent parent;
    try {
      if (!hello.contact.empty()) parent = seating_.seat(hello.rank, hello.host, read_contact(hello.contact));
    } catch (const Error& error) {
      return refuse(link, error.what());
    }
    // The first rank to run out of time ends the meeting. Ending it from here lets all learn who was missing.
    const auto now = Clock::now();
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(meeting_.deadline - now).count();
    if (std::cmp_less(hello.patience_ms, left)) meeting_.deadline = now + std::chrono::milliseconds(hello.patience_ms);
    // If the rank has gone, the next poll says so.
    link.send(encode_message(Admitted{parent.rank, write_contact(parent.contact)}), now);
    if (hello.rank == size() - 1) local_address_ = link.local_address();
    parents_[hello.rank] = parent.rank;
    (parent.rank == 0 ? children_ : on_their_way_)[hello.rank] = std::move(link);
    ++admitted_;
  }

  std::vector<Socket> close() override {
    listeners_.close();
    std::vector<Socket> links;
    links.reserve(on_their_way_.size());
    for (auto& [rank, link] : on_their_way_) links.push_back(std::move(link));
    return links;
  }

  /// Gives their number.
  int take_parts(std::vector<Bytes>& parts, std::vector<bool>& has_come) {
    int taken = 0;
    for (auto& [child, link] : children_) {
      for (; std::optional<Message> message = take_from(child, link); ++taken) {
        Part* const part = std::get_if<Part>(&*message);
        if (part == nullptr || part->rank >= size() || has_come[part->rank])
          fail({child}, "sent a message out of turn");
        has_come[part->rank] = true;
        parts[part->rank] = std::move(part->bytes);
      }
    }
    return taken;
  }

  /// Those that have not called; or else those that have not reached their parents.
  std::vector<int> absentees() const {
    std::vector<int> absent;
    for (int rank = 1; rank < size(); ++rank) {
      if (admitted_ < size() - 1 ? !has(rank) : on_their_way_.contains(rank)) absent.push_back(rank);
    }
    return absent;
  }

  std::string circumstances(std::string_view when) const {
    std::vector<std::string> addresses;
    addresses.reserve(listeners_.sockets().size());
    for (const Socket& listener : listeners_.sockets()) addresses.push_back(listener.local_address().text());
    std::string text = fmt::format(" at {}{}", fmt::join(addresses, " or "), when);
    for (const std::string& reason : refusals()) text += "; rank 0 refused a connection because " + reason;
    return text;
  }

  [[noreturn]] void fail_to_meet() {
    if (admitted_ < size() - 1 && on_their_way_.size() < kMostOnTheirWay)
      fail(absentees(), "never arrived" + circumstances(" within the connect timeout"));
    // A rank admits its children once it has been admitted itself.
    std::set<int> silent;
    for (const auto& [rank, link] : on_their_way_) {
      if (!on_their_way_.contains(parents_[rank])) silent.insert({rank, parents_[rank]});
    }
    fail({silent.begin(), silent.end()},
         "arrived, but did not reach each other within the connect timeout; one may be stopped, or a firewall may be "
         "between them");
  }

  /// A rank passes its children's parts on only once it has sent its own.
  [[noreturn]] void fail_to_gather(const std::vector<bool>& has_come) {
    std::vector<int> silent;
    std::set<int> relays;
    for (int rank = 1; rank < size(); ++rank) {
      if (has_come[rank] || !has_come[parents_[rank]]) continue;
      silent.push_back(rank);
      if (parents_[rank] != 0) relays.insert(parents_[rank]);
    }
    const std::vector<int> between(relays.begin(), relays.end());
    fail(silent,
         "arrived, but then fell silent until the connect timeout" +
             (between.empty() ? "" : fmt::format("; or else {} did, on the way to rank 0", rank_list(between))));
  }

  std::vector<int> parents_;  // by rank
  int admitted_ = 0;
  Listeners listeners_;
  Seating seating_{Meeting::own_host()};
  std::map<int, Socket> on_their_way_;  // to their parents
  std::optional<SocketAddress> local_address_;
};

}  // namespace

std::unique_ptr<Bootstrap> host(const Meeting& meeting) { return std::make_unique<Hub>(meeting); }

}  // namespace dictcomm::detail::rendezvous
