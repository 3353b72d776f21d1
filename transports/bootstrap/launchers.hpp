#pragma once
#include <optional>
#include <string>

#include <dictcomm/config.hpp>

#include "transports/bootstrap/address.hpp"

namespace dictcomm::detail {

/// This process's place in its job.
struct Placement {
  int rank = 0;
  int size = 1;
  std::optional<MeetingPoint> point{};  // empty in a world of one, with Config::all_gather_bytes and with PMIx
  std::string token{};
  bool through_pmix = false;  // the point is still to be learned, from the launcher's PMIx
};

/// The advice for a job whose launcher gives it no meeting point.
constexpr const char* kSetRendezvous =
    "set DICTCOMM_RENDEZVOUS on every rank to host:port, with rank 0's host and a free port";

/// Takes each field from `config`, else from its DICTCOMM_* variable, else from the launcher's variables. It opens
/// no connection. Throws `bootstrap`, saying what to set, where the pieces make no sense or some are missing.
Placement find_placement(const Config& config);

}  // namespace dictcomm::detail
