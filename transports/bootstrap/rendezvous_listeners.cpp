#include "transports/bootstrap/rendezvous_listeners.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <system_error>

namespace dictcomm::detail::rendezvous {
namespace {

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

}  // namespace

Listeners::Listeners(Meeting& meeting) {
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

void Listeners::open_if_due() {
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

}  // namespace dictcomm::detail::rendezvous
