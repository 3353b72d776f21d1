#pragma once
#include <optional>
#include <string>

#include <dictcomm/config.hpp>

#include "transports/bootstrap/address.hpp"

namespace dictcomm::detail {

/// What brings rank 0's invitation to the others, where they have no meeting point yet.
enum class Carrier { none, pmix, pmi };

/// This process's place in its job.
struct Placement {
  int rank = 0;
  int size = 1;
  std::optional<MeetingPoint> point{};  // empty in a world of one, with Config::all_gather_bytes and with a carrier
  Leeway leeway{};
  std::string token{};
  Carrier carrier = Carrier::none;
  std::string warning{};
};

/// The advice for a job whose launcher gives it no meeting point.
constexpr const char* kSetRendezvous =
    "set DICTCOMM_RENDEZVOUS on every rank to host:port, with rank 0's host and a free port";

/// Takes each field from `config`, else from its DICTCOMM_* variable, else from the innermost launcher. It calls no
/// other rank. Throws `bootstrap`, saying what to set, where the pieces make no sense or some are missing.
Placement find_placement(const Config& config);

}  // namespace dictcomm::detail
