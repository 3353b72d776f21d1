#pragma once
#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "runtime/device/devices.hpp"

namespace dictcomm::detail {

/// Moves device memory through pinned host memory, in chunks, so that the copies on both sides overlap. A peer on this
/// host maps the sender's pinned memory and reads it from there; others are sent each chunk.
class Staging {
 public:
  /// All ranks call this together. `gpu` is null on one without a device.
  Staging(Group& group, Gpu* gpu);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  /// At most one message each way for a peer, which must make the matching call.
  void transfer(DeviceMessages sends, DeviceMessages receives);

 private:
  // In round k a sender fills the slot of chunk k + 1, and has heard that chunk k - 3 has been read.
  static constexpr std::size_t kSlots = 4;

  void map_outboxes();
  std::byte* pin(std::byte* shared);
  std::size_t offset(std::size_t lane, std::size_t chunk) const {
    return (lane * kSlots + chunk % kSlots) * chunk_bytes_;
  }
  std::span<std::byte> chunk_of(const DeviceMessage& message, std::size_t chunk) const;
  void copy_out(DeviceMessages sends, std::size_t chunk);
  void post(DeviceMessages sends, DeviceMessages receives, std::size_t chunk);
  void copy_in(DeviceMessages receives, std::size_t chunk);
  void post_acknowledgements(DeviceMessages sends, DeviceMessages receives, std::optional<std::size_t> chunk);

  Group& group_;
  Gpu* gpu_;
  std::size_t chunk_bytes_;
  std::size_t box_bytes_;  // a lane of kSlots chunks for each peer
  Disposal disposal_;
  std::byte* outbox_ = nullptr;
  Memory inbox_;
  std::vector<const std::byte*> peer_outboxes_;  // null where unmapped
  std::vector<bool> mapped_by_;
  std::vector<Memory> in_flight_;  // what the copies of an unfinished transfer may touch
  std::optional<DeviceStream> out_stream_;
  std::optional<DeviceStream> in_stream_;
  std::array<Condition, kSlots> copied_out_;
  std::array<Condition, kSlots> copied_in_;
  std::vector<std::uint64_t> lanes_;  // of each send; equal messages share one
  std::vector<ByteView> tokens_;      // of each receive: the sender's lane
  ByteView acknowledgement_;
};

}  // namespace dictcomm::detail
