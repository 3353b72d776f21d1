// One dict on its way from one rank to another: a frame, and the tensors that travel apart from it.
#pragma once
#include <vector>

#include "runtime/device/devices.hpp"
#include "serialization/frame.hpp"

namespace dictcomm::detail {

/// Of one part, or of several together. Sums stop at the largest number.
struct PartSizes {
  std::uint64_t frame_bytes = 0;           ///< 0 if there is no part
  std::uint64_t rendezvous_bytes = 0;      ///< of the frames that are not eager
  std::uint64_t host_bytes = 0;            ///< of the detached host tensors
  std::uint64_t device_bytes = 0;          ///< of the device tensors, packed
  std::uint64_t largest_device_bytes = 0;  ///< of any one part
  std::uint64_t device_tensors = 0;
  std::uint64_t entries = 0;

  std::uint64_t bytes() const;
  void add(const PartSizes& other);
  void write(ByteWriter& out) const;
  static PartSizes read(ByteReader& reader);
};

/// Memory that travels as it lies. Only a receiver needs the owner.
struct Block {
  std::span<std::byte> bytes;
  std::shared_ptr<const void> owner;
};

struct OutgoingPart {
  /// The dict must stay as it is until the call ends. A frame of up to `eager_bytes` goes with its header.
  void plan(const Dict& dict, const WriteOptions& options, std::size_t eager_bytes, Devices& devices);
  /// Appends the frame if it is eager, and gives where it lies.
  ByteView write_eager_frame(ByteWriter& out) const;
  /// Sets `blocks` to its frame, unless that is eager, or else to its detached host tensors.
  void list_blocks(bool of_frame);

  FrameWriter writer;
  PartSizes sizes;
  std::vector<const Tensor*> host_tensors;  ///< the detached ones
  std::vector<const Tensor*> device_tensors;
  ByteWriter header;          ///< its sizes and its eager frame, if those are for one rank alone
  Buffer frame;               ///< unless it is eager
  Memory packed;              ///< its device tensors
  std::vector<Block> blocks;  ///< what the next round sends
};

struct IncomingPart {
  /// Takes the sizes, and the frame behind them if that is eager.
  void announce(const PartSizes& announced, ByteReader& reader);
  /// Lets an eager frame outlast further rounds.
  void keep_frame();
  /// The dict, whose detached tensors have memory but no elements yet. `blocks` gets that of the host's.
  Dict read(ReadOptions options, Devices& devices);

  PartSizes sizes;
  ByteView frame;             ///< from the start if it is eager
  Buffer buffer;              ///< the frame's memory otherwise
  Memory packed;              ///< its device tensors
  std::vector<Block> blocks;  ///< what the next round fills
};

}  // namespace dictcomm::detail
