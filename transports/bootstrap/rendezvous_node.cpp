#include "transports/bootstrap/rendezvous_node.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <system_error>

#include "base/rank_list.hpp"

namespace dictcomm::detail::rendezvous {
namespace {

// Connections that have not said hello. The oldest makes way for a new one; if it was a rank, it tries again.
constexpr std::size_t kMostStrangers = 64;
constexpr std::size_t kMostRefusalsShown = 4;

// Takes the same time wherever the tokens differ.
bool same_token(std::string_view a, std::string_view b) {
  int difference = a.size() != b.size() ? 1 : 0;
  for (std::size_t i = 0; i < std::min(a.size(), b.size()); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

}  // namespace

void Watch::add(const Socket& socket) {
  if (socket) entries_.push_back(socket.interest());  // poll refuses more entries than a process may have descriptors
}

bool Watch::is_ready(const Socket& socket) const {
  const auto entry = std::ranges::find(entries_, socket.interest().fd, &pollfd::fd);
  return entry != entries_.end() && entry->revents != 0;
}

void Node::serve(std::span<const Socket> listeners, Watch& watch, Clock::time_point until) {
  for (const auto& [child, link] : children_) watch.add(link);
  for (const Socket& link : strangers_) watch.add(link);
  for (const Socket& listener : listeners) watch.add(listener);
  if (!watch.wait(until)) return;

  for (auto& [child, link] : children_) {
    if (!watch.is_ready(link) || link.exchange()) continue;
    while (take_from(child, link)) continue;  // its last words may say why
    fail({child}, "left during start-up");
  }
  for (Socket& link : strangers_) {
    if (watch.is_ready(link)) hear(link);
  }
  std::erase_if(strangers_, [](const Socket& link) { return !link; });
  for (const Socket& listener : listeners) {
    if (watch.is_ready(listener)) accept(listener);
  }
}

void Node::accept(const Socket& listener) {
  try {
    Socket link = listener.accept();
    if (!link) return;
    if (link.peer_is_another_user()) return refuse(link, "it belongs to another user");
    strangers_.push_back(std::move(link));
    if (strangers_.size() > kMostStrangers) strangers_.pop_front();
  } catch (const std::system_error& error) {
    if (strangers_.empty()) fail({rank()}, fmt::format("cannot accept a connection: {}", error.code().message()));
    strangers_.pop_front();  // frees a descriptor for the next try
  }
}

// Leaves `link` empty unless its Hello is still incomplete.
void Node::hear(Socket& link) {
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
  // One that is not expected gets no refusal, since a rank of another job may yet find its own rank 0 at its other
  // port.
  if (is_expected(*hello)) {
    const std::string reason = objection(*hello);
    reason.empty() ? admit(*hello, link) : refuse(link, reason);
  }
  link = {};
}

std::string Node::objection(const Hello& hello) const {
  if (!same_token(hello.token, token_))
    return fmt::format("its token is not rank {}'s, so it belongs to another job or DICTCOMM_TOKEN differs", rank());
  if (hello.size != size()) return fmt::format("its world size is {} but rank {}'s is {}", hello.size, rank(), size());
  if (hello.rank >= size()) return fmt::format("there is no rank {} in a world of {}", hello.rank, size());
  if (hello.rank == rank() || has(hello.rank))
    return fmt::format("another process has already joined as rank {}", hello.rank);
  return {};
}

void Node::refuse(Socket& link, const std::string& reason) {
  link.send(encode_message(Failure{.text = reason}), Clock::now());
  link = {};
  if (refusals_.size() < kMostRefusalsShown) refusals_.insert(reason);
}

std::optional<Message> Node::take_from(int other, Socket& link) {
  std::optional<Message> message;
  try {
    message = link.take(take_message);
  } catch (const Error& error) {
    fail({other}, fmt::format("cannot be understood: {}", error.what()));
  }
  if (const auto* failure = message ? std::get_if<Failure>(&*message) : nullptr) fail(*failure);
  return message;
}

void Node::send_to_children(const Message& message) {
  const Bytes bytes = encode_message(message);
  for (auto& [child, link] : children_) {
    if (link.send(bytes, meeting_.deadline)) continue;
    link.exchange();
    while (take_from(child, link)) continue;
    link = {};  // nothing can follow half a message
    fail({child}, Clock::now() < meeting_.deadline ? "left during start-up" : "stopped reading during start-up");
  }
}

void Node::fail(const std::vector<int>& ranks, const std::string& what_they_did) {
  fail(Failure{ranks, rank_list(ranks) + " " + what_they_did});
}

void Node::fail(const Failure& failure) {
  const Bytes bytes = encode_message(failure);
  std::vector<Socket> links = close();  // first, or a rank that tries again at once would find this meeting
  for (auto& [child, link] : children_) links.push_back(std::move(link));
  for (const Socket& link : links) {
    if (link) link.send(bytes, Clock::now());
  }
  throw Error(Errc::bootstrap, failure.text, failure.ranks);
}

}  // namespace dictcomm::detail::rendezvous
