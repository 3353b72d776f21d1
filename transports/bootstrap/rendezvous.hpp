// The rendezvous is a tree. Every rank calls rank 0, the hub, which keeps a few as its children and sends the others
// on to a rank that came earlier. So no rank holds many connections, or sends a table to many ranks.
//
//   spoke: Hello        hub: Admitted, with a parent; or Failure to that spoke alone
//   spoke: the same with that parent, and then Admitted to the hub, which hangs up
//                       hub: stops listening once all are in, and sends an empty Part down the tree
//   spoke: its Part, which is passed up as it comes
//                       hub: the table of all parts, down the tree                (once for each all_gather)
//
// No rank leaves a meeting before the hub has stopped listening, so a rank's next meeting at the same point can
// only reach the hub's next listener. Where the job cannot start, one Failure goes along all links.
#pragma once
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/hash.hpp"
#include "transports/bootstrap/bootstrap.hpp"
#include "transports/bootstrap/host.hpp"
#include "transports/bootstrap/messages.hpp"
#include "transports/bootstrap/socket.hpp"

namespace dictcomm::detail::rendezvous {

struct Meeting {
  int rank;
  int size;
  MeetingPoint point;
  std::string token;
  std::chrono::steady_clock::time_point deadline;
  /// From then on, `warn` is told once who is being waited for.
  std::chrono::steady_clock::time_point warn_at = std::chrono::steady_clock::time_point::max();
  std::function<void(std::string_view)> warn{};
  Leeway leeway{};

  /// Rank 0 listens at the first that is free, and the others call them all.
  std::vector<std::uint16_t> ports() const {
    std::vector<std::uint16_t> all;
    if (!leeway.shuns_own_port) all.push_back(point.port);
    if (leeway.spare_port != 0) all.push_back(leeway.spare_port);
    return all;
  }
  /// What a Hello at this port says in `spare_for`.
  std::uint16_t spare_for(std::uint16_t port) const { return port == point.port ? 0 : point.port; }

  /// What a Hello of this process says in `host`.
  static std::uint64_t own_host() { return hash_bytes(bytes_of(network_identity())); }

  /// Warns with `text()` if the time for that has come.
  void warn_if_due(const std::function<std::string()>& text) {
    const auto now = std::chrono::steady_clock::now();
    if (now < warn_at || now >= deadline) return;
    warn_at = std::chrono::steady_clock::time_point::max();
    const auto left = std::chrono::ceil<std::chrono::seconds>(deadline - now);
    if (warn) warn("connect: " + text() + ". It times out in " + std::to_string(left.count()) + " s");
  }
};

/// Rank 0's side and the others' side. Both return once every rank has arrived, and throw `bootstrap`.
std::unique_ptr<Bootstrap> host(const Meeting& meeting);
std::unique_ptr<Bootstrap> attend(const Meeting& meeting);

}  // namespace dictcomm::detail::rendezvous
