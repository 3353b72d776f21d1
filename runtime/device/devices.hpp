// What the rest of the runtime knows of devices. This header has the communicator's device and its link to the others';
// tensor_moves.hpp has what a rank does on its device alone. The probe and the two paths lie behind DeviceLink.
#pragma once
#include <optional>
#include <string>
#include <vector>

#include <dictcomm/value.hpp>

#include "runtime/core/call.hpp"
#include "runtime/device/verdict.hpp"
#include "transports/cuda/queue.hpp"

namespace dictcomm::detail {

/// Device memory to send to a peer or receive from it: aligned to 16 bytes, a multiple of that long, and with no work
/// pending on it. A rank with no device receives into host memory.
struct DeviceMessage {
  int peer;
  std::span<std::byte> bytes;
  Memory owner;
};
using DeviceMessages = std::span<const DeviceMessage>;

/// The block of a rank's device memory that its peers map. It has room for 64 MiB of tensors with their padding.
inline std::size_t arena_bytes(const SharedSettings& settings) {
  return 66 * std::min<std::size_t>(settings.chunk_bytes, 1 << 20) / 64 * 64;
}

/// Moves device memory between ranks, and trusts no path unseen. A pair of ranks goes direct only after a probe has
/// crossed it intact, and faster than through the host, and for as long as every payload's checksum matches; otherwise
/// it is staged. All ranks know all verdicts.
class DeviceLink {
 public:
  virtual ~DeviceLink() = default;

  /// All ranks call this together, with at most one message each way for a peer. `largest` is the size of the largest
  /// message between any ranks. On return, what was received is complete and right.
  virtual void transfer(DeviceMessages sends, DeviceMessages receives, std::size_t largest) = 0;

  /// Each rank's arena, if the kernels of all may read those of all; otherwise none. Between transfers, a rank may fill
  /// its own. Whoever reads another's must compare checksums.
  virtual std::span<std::byte* const> arenas() const = 0;
  /// A transfer() of what kernels have read damaged from there. It ends their use.
  virtual void transfer_again(DeviceMessages sends, DeviceMessages receives, std::size_t largest) = 0;

  virtual bool has_device(int rank) const = 0;
  virtual bool all_have_devices() const = 0;
  virtual Verdict verdict(int from, int to) const = 0;
  /// Of what this rank sends to the peer: "direct (cuda_ipc)", or "staged: " and why.
  virtual std::string path(int peer) const = 0;
  /// What opening the link spent on probes, without starting UCX or pinning memory.
  virtual std::chrono::nanoseconds probe_time() const = 0;
};

/// A communicator's one device and its link to the others'. Both wait for the first call that needs them, so a
/// program with only host values never touches a GPU.
class Devices {
 public:
  /// The most result memory that take_spare() gives.
  static constexpr std::size_t kSpareBytes = 256 << 10;

  explicit Devices(Group& group) : group_(group), gpu_(own_gpu_) {}
  /// For a pair of ranks, which has a link of its own between the devices of `whole`.
  Devices(Group& pair, Devices& whole) : group_(pair), gpu_(whole.gpu_) {}

  /// Binds to the device that one of the caller's tensors is on. Throws `invalid_argument` if bound to another.
  void bind(Device device) {
    if (gpu_ == nullptr || gpu_->device() != device) bind_slowly(device);
  }
  /// The bound device. If there is none yet: Config::device, the caller's current one, or the one that goes with the
  /// local rank. Null if this process has no device.
  Gpu* gpu();
  /// On the bound device, which must exist. It waits no longer than the call may.
  Queue queue(Stream stream, const DeviceAllocator& allocator = {});
  std::optional<int> bound() const { return gpu_ != nullptr ? std::optional(gpu_->device().index()) : std::nullopt; }

  /// While this lives, calls run on behalf of another thread, and on a stream of the library's in place of theirs.
  class Background {
   public:
    Background(Devices& devices, std::optional<int> callers_device) : devices_(devices), device_(callers_device) {
      devices.background_ = this;
    }
    Background(const Background&) = delete;
    Background& operator=(const Background&) = delete;
    ~Background() { devices_.background_ = nullptr; }

   private:
    friend Devices;
    Devices& devices_;
    std::optional<int> device_;
  };

  bool is_in_background() const { return background_ != nullptr; }

  /// Before the ranks agree: makes sure that a small result will have a place on the bound device, so that they need
  /// no further round to tell each other so.
  void ensure_spare(Stream stream);
  Reservation take_spare();

  /// All ranks make the first call together. It ends the life of the call's messages, and a rank that is out of memory,
  /// or whose stream is being captured, fails it recoverably. Null in a world of one.
  DeviceLink* link(Call& call, Stream stream);
  /// The same outside any call.
  DeviceLink* link();
  /// Empty until there is a link.
  std::vector<std::string> paths() const;
  void abandon() noexcept { link_.reset(); }

 private:
  void bind_slowly(Device device);

  Group& group_;
  Gpu* own_gpu_ = nullptr;
  Gpu*& gpu_;
  const Background* background_ = nullptr;
  Memory spare_;
  bool has_warned_ = false;
  std::unique_ptr<DeviceLink> link_;
};

/// What an async call needs of the thread that made it: its device, and the work that was in its stream. The call waits
/// for that much and then uses a stream of its own, so that it overlaps with what the caller queues meanwhile.
class Submission {
 public:
  /// What is wrong with the stream goes into `refusal`, for all ranks to hear.
  Submission(const Dict& dict, Stream stream, std::string& refusal);

  Devices::Background await(Call& call, Devices& devices) const {
    if (is_ready_) call.group().wait_until(is_ready_);
    return {devices, device_};
  }

 private:
  std::optional<int> device_ = current_device();
  Condition is_ready_;
};

}  // namespace dictcomm::detail
