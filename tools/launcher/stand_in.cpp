#include "tools/launcher/stand_in.hpp"

#include <fmt/format.h>

#include <stdexcept>

namespace dictcomm::detail {
namespace {

using rendezvous::Admitted, rendezvous::Hello, rendezvous::Message;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kMoment{100};

}  // namespace

void StandIn::add(int rank, const std::string& how) {
  if (!has_work()) cause_ = {{rank}, fmt::format("rank {} {} before the ranks could meet", rank, how)};
  hub_has_ended_ = hub_has_ended_ || rank == 0;
}

void StandIn::work() {
  if (!has_work()) return;
  try {
    if (!std::exchange(has_looked_up_, true)) addresses_ = resolve(point_);
    hub_has_ended_ ? be_the_hub() : call_the_hub();
  } catch (const std::runtime_error&) {
    return;  // the ranks still have their connect timeout
  }
}

// To arrive and hang up ends the meeting, with this rank's name on it.
void StandIn::call_the_hub() {
  for (const SocketAddress& address : addresses_) {
    const Socket socket = Dialler().dial(address, Clock::now() + kMoment);
    if (!socket || socket.peer_is_another_user()) continue;
    socket.send(encode_message(Hello{cause_.ranks[0], size_, INT64_MAX, token_}), Clock::now() + kMoment);
    return;
  }
}

void StandIn::be_the_hub() {
  while (!addresses_.empty()) {
    const SocketAddress address = addresses_.back();
    addresses_.pop_back();
    listeners_.push_back(Socket::listen(address));
  }
  const auto deadline = Clock::now() + kMoment;
  for (const Socket& listener : listeners_) {
    for (Socket link; Clock::now() < deadline && (link = listener.accept());) {
      const std::optional<Message> message = link.await(rendezvous::take_greeting, deadline);
      const Hello* hello = message ? std::get_if<Hello>(&*message) : nullptr;
      if (hello == nullptr || hello->token != token_) continue;
      link.send(encode_message(Admitted{}), deadline);
      link.send(encode_message(cause_), deadline);
    }
  }
}

}  // namespace dictcomm::detail
