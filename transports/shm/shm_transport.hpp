#pragma once
#include <cstddef>
#include <memory>
#include <span>

#include "transports/transport.hpp"

namespace dictcomm::detail {

/// This rank's outgoing mailboxes, one for each peer, for the others to attach.
Transport::Mapping map_mailboxes(Transport& transport, int ranks);

/// Carries messages between the ranks of one host by plain copies through each other's mailboxes. No rank reaches any
/// other memory of a peer. `mapper` owns the mappings.
std::unique_ptr<Transport> make_shm_transport(std::unique_ptr<Transport> mapper, int rank,
                                              std::span<std::byte* const> mailboxes);

}  // namespace dictcomm::detail
