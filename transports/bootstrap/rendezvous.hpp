// The rendezvous is a star: rank 0 is the hub, and each other rank a spoke with one connection to it.
//
//   spoke: Hello        hub: Admitted, or Failure to that spoke alone
//                       hub: stops listening once all are in, then sends empty Parts to each
//   spoke: its Parts    hub: everybody's Parts                                  (once for each all_gather)
//
// No rank leaves a meeting before the hub has stopped listening, so a rank's next meeting at the same point can
// only reach the hub's next listener. Where the job cannot start, the hub sends all spokes the same Failure.
#pragma once
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "transports/bootstrap/bootstrap.hpp"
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
