#pragma once
#include <functional>
#include <optional>
#include <vector>

#include <dictcomm/options.hpp>

#include "runtime/core/call.hpp"
#include "runtime/device/devices.hpp"
#include "serialization/frame.hpp"

namespace dictcomm::detail {

/// The calls that move whole dicts: all_gather, gather and broadcast.
class Gatherer {
 public:
  explicit Gatherer(Devices& devices) : devices_(devices) {}
  /// Gives the dicts that this rank is to receive, in rank order. `input` is called before the ranks agree, so what it
  /// throws is thrown on all; its dict must last until the return.
  std::vector<Dict> run(Call& call, const std::function<const Dict&()>& input, const GatherOptions& options);

 private:
  /// Memory to be sent or received as one message.
  struct Block {
    std::span<std::byte> bytes;
    std::shared_ptr<const void> owner;
  };
  /// What one rank gives.
  struct Offer {
    std::uint64_t frame_bytes = 0;  // 0 if it gives nothing
    std::uint64_t detached_bytes = 0;
    std::uint64_t entries = 0;
    std::uint64_t device_tensors = 0;
    std::uint64_t device_bytes = 0;  // of them all, packed; part of `detached_bytes`
    std::uint64_t max_bytes = 0;     // its own limits
    std::uint64_t max_entries = 0;
    Place place = Place::as_sent;  // for what it receives
    Memory packed;                 // where they are on this rank
    ByteView frame;                // from the start if it is eager
    Buffer buffer;                 // the frame's memory otherwise
    std::vector<Block> blocks;     // what the next round moves
  };

  void describe(const Call& call, const Dict& dict, ByteWriter& message);
  void read_offers(Call& call, std::span<const ByteView> payloads);
  void check_limits(Call& call) const;
  std::vector<Dict> move_all(Call& call, const GatherOptions& options, std::optional<Dict>& own);
  void keep_frames();
  void make_room_on_device(Call& call, const GatherOptions& options);
  void make_room_for_frames(const Call& call);
  Dict read(const Call& call, int rank);
  void move_detached(const Call& call);
  void move_device_tensors(const Call& call);
  void place(std::span<Dict> dicts, const GatherOptions& options);
  void move_blocks(const Call& call, const std::function<void()>& meanwhile);

  Devices& devices_;
  FrameWriter writer_;
  ByteView whole_frame_;                     // this rank's, if it is eager, holds all its data and is wanted here too
  std::vector<const Tensor*> host_tensors_;  // this rank's detached ones
  std::vector<const Tensor*> device_tensors_;
  std::vector<Offer> offers_;
};

}  // namespace dictcomm::detail
