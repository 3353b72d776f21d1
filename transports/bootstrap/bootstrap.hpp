#pragma once
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <dictcomm/config.hpp>

#include "base/settings.hpp"
#include "transports/bootstrap/address.hpp"

namespace dictcomm::detail {

/// A slow way for ranks to reach each other, used until the transport is up and then destroyed.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// What each rank passed, in rank order. All ranks call it equally often. Throws `bootstrap`.
  virtual std::vector<Bytes> all_gather(std::span<const std::byte> mine) = 0;
  /// An address of this host that another rank is known to reach.
  virtual std::optional<SocketAddress> local_address() const { return std::nullopt; }
};

/// Finds this process's launcher and meets the other ranks; with no launcher, a world of one.
/// The meeting and its all_gathers share `settings.connect_timeout`. Throws `bootstrap`.
std::unique_ptr<Bootstrap> meet_peers(const Config& config, const Settings& settings,
                                      const std::function<void(std::string_view)>& warn = {});

}  // namespace dictcomm::detail
