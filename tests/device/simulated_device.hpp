// Devices for tests, to be installed with detail::use_platform. They are for one thread at a time.
#pragma once
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "transports/device/accelerator.hpp"

namespace dictcomm::test {

/// Three devices that forgive less than real ones. Their memory starts as garbage, and faults when the host or another
/// device touches it. A stream's work runs only once that stream has been polled twice, or the device is waited for.
/// Their direct transport is a host one with a copy at each end, and like UCX it waits for no stream.
detail::Platform& simulated_platform();

/// What is wrong with the direct transport. Give all ranks the same.
struct LinkFault {
  enum class Kind {
    none,
    zeros,
    garbage,
    one_bit,        ///< of the last byte is flipped
    stale,          ///< the destination keeps what it held
    nothing,        ///< arrives, and the receiver goes on waiting
    no_cuda_in_ucx  ///< there is no direct transport
  };
  Kind kind = Kind::none;
  std::optional<int> from{};  ///< only what this rank sends
  std::optional<int> to{};    ///< only what this rank receives
  std::size_t above = 0;      ///< only messages of more bytes
};

/// Any platform, real or simulated, with its use counted and with faults on demand.
class WatchedPlatform final : public detail::Platform {
 public:
  struct Use {
    int contexts = 0;
    int launches = 0;
    int copies = 0;
    int calls = 0;  ///< of any kind
    bool operator==(const Use&) const = default;
  };

  explicit WatchedPlatform(detail::Platform& inner) : inner_(inner) {}

  int device_count() override;
  std::string description() override { return has_devices ? inner_.description() : "the devices are hidden"; }
  std::optional<int> current_device() override;
  std::unique_ptr<detail::Accelerator> open(int index) override;
  std::unique_ptr<detail::Transport> direct_transport(const detail::UcxOptions& options) override;

  /// Applies to each message as it is posted, so a link can go bad after its probe.
  LinkFault fault;
  bool has_devices = true;

  std::map<int, Use> use;   ///< of each device that has been opened
  int queries = 0;          ///< for the devices, which would start a real driver
  int direct_messages = 0;  ///< sent or received
  int spoiled_messages = 0;

 private:
  detail::Platform& inner_;
  std::map<int, detail::Accelerator*> opened_;  // uncounted
};

/// Copies on a stream of its own, and waits for no other.
void copy_now(detail::Accelerator& device, void* to, const void* from, std::size_t size);

}  // namespace dictcomm::test
