// What rank 0 and the other ranks have in common: callers to admit, and children to pass messages to.
#pragma once
#include <deque>
#include <map>
#include <set>

#include "transports/bootstrap/rendezvous.hpp"

namespace dictcomm::detail::rendezvous {

/// Sleeps on several sockets, and then tells which have something to do.
class Watch {
 public:
  void add(const Socket& socket);
  /// False if the deadline came first.
  bool wait(Socket::TimePoint deadline) { return poll_until(entries_, deadline); }
  bool is_ready(const Socket& socket) const;

 private:
  std::vector<pollfd> entries_;
};

class Node : public Bootstrap {
 public:
  int rank() const override { return meeting_.rank; }
  int size() const override { return meeting_.size; }

 protected:
  using Clock = std::chrono::steady_clock;

  Node(Meeting meeting, std::string token) : meeting_(std::move(meeting)), token_(std::move(token)) {}

  /// Sleeps until something happens on these sockets, those of callers or children or the others in `watch`, or until
  /// `until`. It deals with all but those others.
  void serve(std::span<const Socket> listeners, Watch& watch, Clock::time_point until);
  void turn_strangers_away() { strangers_.clear(); }
  /// Tells the caller why, and hangs up.
  void refuse(Socket& link, const std::string& reason);
  const std::set<std::string>& refusals() const { return refusals_; }

  /// The next whole message of another rank.
  std::optional<Message> take_from(int other, Socket& link);
  void send_to_children(const Message& message);
  [[noreturn]] void fail(const std::vector<int>& ranks, const std::string& what_they_did);
  /// Tells all that this rank is linked to, and throws.
  [[noreturn]] void fail(const Failure& failure);

  Meeting meeting_;
  std::string token_;               ///< that callers must give
  std::map<int, Socket> children_;  ///< by rank

 private:
  /// Whether a caller is meant for this listener at all.
  virtual bool is_expected(const Hello& /*hello*/) const { return true; }
  /// Whether that rank is here already.
  virtual bool has(int rank) const { return children_.contains(rank); }
  virtual void admit(const Hello& hello, Socket& link) = 0;
  /// Stops listening, and gives the links that are not children's.
  virtual std::vector<Socket> close() = 0;

  void accept(const Socket& listener);
  void hear(Socket& link);
  std::string objection(const Hello& hello) const;

  std::deque<Socket> strangers_;
  std::set<std::string> refusals_;
};

}  // namespace dictcomm::detail::rendezvous
