#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "transports/cuda/gpu.hpp"

namespace dictcomm::detail {

/// Elements in device memory. With no strides they are contiguous.
struct Strided {
  std::byte* data;
  std::size_t item_size;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;  ///< in elements
};

/// Throws `invalid_argument` if the stream is being captured into a CUDA graph.
void refuse_capture(Gpu& gpu, Stream stream);

/// Work for one stream, in order. Copies within the device are saved up, and run as one kernel however many they are,
/// so those between two other steps must not depend on each other.
class Queue {
 public:
  /// Refuses a captured stream, loads the kernels, and probes their access to pinned memory.
  Queue(Gpu& gpu, Stream stream, Waiter waiter = wait_outside_call, DeviceAllocator allocator = {});
  Queue(Queue&&) = default;
  Queue& operator=(Queue&&) = delete;
  /// Unfinished work keeps its memory for good.
  ~Queue();

  Gpu& gpu() const { return gpu_; }
  // These two are Gpu's, but first use up what has been reserved.
  Memory scratch(std::size_t size);
  Memory result(std::size_t size);
  Memory pinned(std::size_t size) { return waits_ ? gpu_.pinned(size) : gpu_.lasting_pinned(size); }
  /// Where the next kernel is to use pinned memory that the host has filled: there, or if kernels cannot reach that, in
  /// a copy on the device. With `is_read_back`, what it writes is in the pinned memory after finish().
  std::byte* for_kernel(std::byte* pinned, std::size_t size, bool is_read_back);
  /// Sets memory aside for them, while the ranks can still fail together.
  void reserve(std::size_t results, std::size_t scratch);
  void reserve_results(Reservation results) { results_ = std::move(results); }
  /// Waits until other streams may write to the results so far, which an allocator gives for this stream alone.
  void share_results() {
    if (allocator_) drain();
  }
  /// Keeps memory alive until the work so far, and all up to the next finish(), is done.
  std::byte* keep(Memory memory);

  void move(const std::byte* from, std::byte* to, std::size_t size);
  /// Also adds the bytes' checksum to `checksum`, which must last until finish(). `position` counts their first Words.
  void summed_move(std::span<const std::byte> from, std::byte* to, std::uint64_t position, std::uint64_t& checksum);
  void pack(const Strided& from, std::byte* to) { move_strided(from, to, true); }
  void unpack(const std::byte* from, const Strided& to) { move_strided(to, const_cast<std::byte*>(from), false); }

  /// `from` is free again on return.
  void upload(const std::byte* from, std::byte* to, std::size_t size);
  /// Finishes the queue.
  void download(const std::byte* from, std::byte* to, std::size_t size);

  /// One tensor, or part of one. `task` has all but the operands, the range, `found` and `checksum` set.
  struct Reduction {
    ReduceTask task;
    std::size_t count;
    std::vector<Operand> operands;
    std::uint64_t* checksum = nullptr;    ///< as in summed_move(), of the operands that have a position
    const std::uint8_t* found = nullptr;  ///< set here; to be read after finish(), while the result of reduce() lives
  };
  /// One kernel for each wide type among them.
  [[nodiscard]] Memory reduce(std::span<Reduction> reductions);

  /// Launches the copies that have been saved up.
  void flush();
  void finish();
  /// The same, but false if the work has not ended within `limit`. The queue is then of no more use.
  bool finish_within(std::chrono::milliseconds limit);
  /// From here on finish() leaves the work in the stream, unless the queue has reserved scratch memory. For uploads
  /// and unpacking from pinned(), which then lasts as long as they may run.
  void stop_waiting() { waits_ = scratch_.block() != nullptr || !reaches_pinned(); }
  /// Waits for all that is in the stream, the caller's own work too.
  void drain();

 private:
  struct Unprobed {};
  struct ReadBack {
    std::byte* pinned;
    const std::byte* device;
    std::size_t size;
  };

  Queue(Gpu& gpu, Stream stream, Waiter waiter, Unprobed /*tag*/)
      : gpu_(gpu), stream_(stream), waiter_(std::move(waiter)) {}
  static void probe_pinned(Gpu& gpu, const Waiter& waiter);
  bool reaches_pinned() const { return gpu_.pinned_access() == Gpu::PinnedAccess::sound; }
  void launch_moves();
  void move_strided(const Strided& strided, std::byte* packed, bool is_source);
  void add_moves(Move move, std::uint64_t units, std::ptrdiff_t layout);
  std::byte* place_tasks(std::byte* pinned, std::size_t size);
  void copy(std::byte* to, const std::byte* from, std::size_t size);
  template <class Tasks>
  void give_shares(Tasks&& tasks);
  void note_end();

  Gpu& gpu_;
  Stream stream_;
  Waiter waiter_;
  DeviceAllocator allocator_;
  Reservation results_;
  Reservation scratch_;
  std::vector<Move> moves_;
  std::vector<Layout> layouts_;
  std::vector<std::pair<std::size_t, std::size_t>> layout_of_;  // positions in moves_ and layouts_
  std::vector<Memory> kept_;
  std::vector<ReadBack> read_backs_;
  std::vector<std::pair<std::uint64_t*, const std::uint64_t*>> shares_;  // checksums, and what a block will add
  bool busy_ = false;
  bool waits_ = true;
};

/// A queue for a read outside any call that is given no stream, and which therefore comes after the work in them all.
Queue after_all_streams(Device device);

}  // namespace dictcomm::detail
