#include "transports/bootstrap/invitation.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>
#include <system_error>

#include <dictcomm/detail/connect_wait.hpp>

#include "base/process.hpp"
#include "base/waiting.hpp"
#include "transports/bootstrap/host.hpp"
#include "transports/bootstrap/pmi.hpp"
#include "transports/bootstrap/pmix.hpp"
#include "transports/bootstrap/socket.hpp"

namespace dictcomm::detail {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr milliseconds kFirstDial{100};

// Bound but never listening: the rendezvous can bind it again for each meeting, and the kernel gives it to nobody else.
std::uint16_t reserve_port() {
  static FileDescriptor reservation;
  SocketAddress address = numeric_address(any_host_address());
  reservation.reset(socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (!reservation || bind(reservation.get(), address.get(), address.length) != 0 ||
      setsockopt(reservation.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      getsockname(reservation.get(), address.get(), &address.length) != 0) {
    throw std::system_error(errno, std::generic_category(), "reserving a port");
  }
  return address.port();
}

/// This host's addresses, without brackets or a port.
std::vector<std::string> own_hosts() {
  std::vector<std::string> hosts;
  for (const SocketAddress& address : host_addresses()) {
    std::string& host = hosts.emplace_back(address.text());
    host.resize(host.rfind(':'));
    std::erase_if(host, [](char letter) { return letter == '[' || letter == ']'; });
  }
  return hosts;
}

std::string write_invitation(int rank) {
  return rank == 0 ? Invitation{random_token(), reserve_port(), own_hosts()}.text() : "";
}

const std::string& through_pmi(int rank, Clock::time_point deadline) {
  static const std::string invitation = pmi::broadcast(rank, write_invitation(rank), deadline);
  return invitation;
}

// PMIx can block anywhere, so it gets a thread. One that overruns is left waiting, and the next connect waits for it.
const std::string& through_pmix(int rank, Clock::time_point deadline) {
  static auto* const invitation = new std::string;
  static const Condition has_come = run_aside([rank] { *invitation = pmix::broadcast(rank, write_invitation(rank)); });
  if (wait_in_connect(has_come, deadline)) return *invitation;
  throw std::runtime_error("not every rank called connect() within the connect timeout, and PMIx does not say which");
}

// The first of rank 0's addresses that takes a connection. The rendezvous ignores one that closes without a word.
MeetingPoint find_route(std::vector<std::string> hosts, std::uint16_t port, Clock::time_point deadline) {
  // An address that two hosts both have, such as that of a container bridge, leads back here.
  const std::vector<std::string> own = own_hosts();
  const auto is_own = [&own](const std::string& host) { return std::find(own.begin(), own.end(), host) != own.end(); };
  if (!std::all_of(hosts.begin(), hosts.end(), is_own)) std::erase_if(hosts, is_own);

  Dialler dialler;
  for (milliseconds dial = kFirstDial;; dial = std::min(2 * dial, Dialler::kLongestDial)) {
    for (const std::string& host : hosts) {
      MeetingPoint point{host, port};
      if (dialler.dial(resolve(point).front(), std::min(Clock::now() + dial, deadline))) return point;
    }
    if (!dialler.pause(deadline)) break;
  }
  throw Error(Errc::bootstrap, "rank 0 could not be reached within the connect timeout" + dialler.tried(), {0});
}

}  // namespace

std::string Invitation::text() const { return fmt::format("{} {} {}", token, port, fmt::join(hosts, " ")); }

std::optional<Invitation> parse_invitation(const std::string& text) {
  std::istringstream words(text);
  Invitation invitation;
  if (!(words >> invitation.token >> invitation.port) || invitation.port == 0) return std::nullopt;
  for (std::string host; words >> host;) {
    const auto point = parse_meeting_point(MeetingPoint{host, invitation.port}.text());
    if (!point || point->name != host) return std::nullopt;
    invitation.hosts.push_back(host);
  }
  return invitation.hosts.empty() ? std::nullopt : std::optional(invitation);
}

void place_by_invitation(Placement& placement, Clock::time_point deadline) {
  const bool is_pmix = placement.carrier == Carrier::pmix;
  try {
    const auto invitation = parse_invitation((is_pmix ? through_pmix : through_pmi)(placement.rank, deadline));
    if (!invitation) throw std::runtime_error("rank 0's invitation cannot be understood");
    if (placement.token.empty()) placement.token = invitation->token;
    placement.point = placement.rank == 0 ? MeetingPoint{any_host_address(), invitation->port}
                                          : find_route(invitation->hosts, invitation->port, deadline);
  } catch (const Error&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw Error(Errc::bootstrap, fmt::format("rank {0} cannot meet the others through {1}: {2}; to do without {1}, {3}",
                                             placement.rank, is_pmix ? "PMIx" : "PMI", error.what(), kSetRendezvous));
  }
}

}  // namespace dictcomm::detail
