#pragma once
#include <memory>
#include <span>

#include "transports/shm/neighbour.hpp"
#include "transports/transport.hpp"

namespace dictcomm::detail {

/// This rank's mailboxes, for its neighbours to attach. `neighbours` counts this rank too.
Transport::Mapping map_mailboxes(Transport& network, std::size_t neighbours);

/// Replaces `network` by a transport that goes through shared memory to the neighbours whose memory is given, and
/// through `network`, which owns the mappings, to all other ranks. `needs_network` says whether any two ranks of the
/// group must. Throws `bootstrap`.
void add_router(std::unique_ptr<Transport>& network, int rank, std::span<const Neighbour> neighbours,
                bool needs_network);

}  // namespace dictcomm::detail
