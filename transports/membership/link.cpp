#include "transports/membership/link.hpp"

#include <fmt/format.h>

#include <system_error>

namespace dictcomm::detail::control {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kMostUnsent = 16 << 20;  // for a peer that has stopped reading

/// Throws std::system_error unless the listener answers as the rank that it should be.
void greet(Link link, const Hello& hello, int world_size, Clock::time_point deadline, Dialled& dialled) {
  link.send(hello);
  std::vector<Message> received;
  while (received.empty()) {
    pollfd interest = link.interest();
    if (!poll_until({&interest, 1}, deadline)) throw std::system_error(std::make_error_code(std::errc::timed_out));
    if (!link.exchange(received, world_size) && received.empty())
      throw std::system_error(std::make_error_code(std::errc::connection_refused));
  }
  if (!std::holds_alternative<Welcome>(received[0]))
    throw std::system_error(std::make_error_code(std::errc::protocol_error));
  link.send(Welcome{});
  dialled.link = std::move(link);
  dialled.received.assign(received.begin() + 1, received.end());
}

}  // namespace

void Link::send(const Message& message) {
  const bool will_come_again = std::holds_alternative<Query>(message) || std::holds_alternative<Status>(message) ||
                               std::holds_alternative<Beats>(message);
  if (will_come_again && socket_.unsent_bytes() > kMostUnsent) return;
  ByteWriter bytes;
  write_message(message, bytes);
  socket_.post(bytes.view());
}

bool Link::exchange(std::vector<Message>& received, int world_size) {
  const auto take_all = [&](ByteView& bytes) {
    while (std::optional<Message> message = take_message(bytes, world_size)) received.push_back(std::move(*message));
    return true;
  };
  try {
    const bool is_open = socket_.exchange();
    return socket_.take(take_all) && is_open;
  } catch (const std::runtime_error&) {
    return false;
  }
}

Dialled dial(const Contact& contact, bool same_host, int from, int world_size, std::chrono::milliseconds patience) {
  Dialled dialled;
  for (const SocketAddress& address : contact.addresses_for(same_host)) {
    const Clock::time_point deadline = Clock::now() + patience;
    bool is_connected = false;
    try {
      Link link(Socket::connect(address, deadline));
      is_connected = true;
      greet(std::move(link), {contact.secret, from}, world_size, deadline, dialled);
      break;
    } catch (const std::system_error& error) {
      // Any address but the likeliest may belong to some other host. One that takes the call and says nothing may be
      // that of a stopped rank.
      const bool is_first = dialled.tried.empty();
      if (is_first) dialled.is_gone = error.code() == std::errc::connection_refused;
      if (is_connected && error.code() == std::errc::timed_out) dialled.is_gone = false;
      dialled.tried += fmt::format("{}{} ({})", is_first ? "" : ", ", address.text(), error.code().message());
    }
  }
  return dialled;
}

void leave_word(const Contact& contact, bool same_host, int from, const std::vector<Message>& messages,
                std::chrono::milliseconds patience) {
  ByteWriter bytes;  // in one piece, as a link that ends between the greeting and the farewell would tell of a death
  write_message(Hello{contact.secret, from}, bytes);
  write_message(Welcome{}, bytes);
  for (const Message& message : messages) write_message(message, bytes);
  for (const SocketAddress& address : contact.addresses_for(same_host)) {
    try {
      return Socket::connect(address, Clock::now() + patience).post(bytes.view());
    } catch (const std::system_error&) {
      continue;
    }
  }
}

}  // namespace dictcomm::detail::control
