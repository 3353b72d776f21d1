#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "transports/device/gpu.hpp"

namespace dictcomm::detail {

/// Returns once `done()` is true, or throws.
using Waiter = std::function<void(const std::function<bool()>& done)>;

/// Elements in device memory. With no strides they are contiguous.
struct Strided {
  std::byte* data;
  std::size_t item_size;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;  ///< in elements
};

/// Work for one stream, in order. Copies within the device are saved up, and run as one kernel however many they are,
/// so those between two other steps must not depend on each other.
class Queue {
 public:
  /// Without a waiter, finish() takes as long as the stream does.
  Queue(Gpu& gpu, Stream stream, Waiter waiter = {}) : gpu_(gpu), stream_(stream), waiter_(std::move(waiter)) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  /// Unfinished work keeps its memory for good.
  ~Queue();

  Gpu& gpu() const { return gpu_; }
  /// Keeps memory alive until the work so far, and all up to the next finish(), is done.
  std::byte* keep(Memory memory);

  void move(const std::byte* from, std::byte* to, std::size_t size);
  void pack(const Strided& from, std::byte* to) { move_strided(from, to, true); }
  void unpack(const std::byte* from, const Strided& to) { move_strided(to, const_cast<std::byte*>(from), false); }

  /// `from` is free again on return.
  void upload(const std::byte* from, std::byte* to, std::size_t size);
  /// Finishes the queue.
  void download(const std::byte* from, std::byte* to, std::size_t size);

  /// One tensor, or part of one. `task` has all but the operands, the range and `found` set.
  struct Reduction {
    ReduceTask task;
    std::size_t count;
    std::vector<Operand> operands;
    const std::uint8_t* found = nullptr;  ///< set here; to be read after finish(), while the result of reduce() lives
  };
  /// One kernel for each wide type among them.
  [[nodiscard]] Memory reduce(std::span<Reduction> reductions);

  /// `data` is aligned to 16 bytes, and a multiple of that long. Give the result to checksum_of() after finish().
  [[nodiscard]] Memory checksum(std::span<const std::byte> data);
  static std::uint64_t checksum_of(const Memory& parts);

  void finish();
  /// Waits for all that is in the stream, the caller's own work too.
  void drain();

 private:
  void move_strided(const Strided& strided, std::byte* packed, bool is_source);
  void add_moves(Move move, std::uint64_t units, std::ptrdiff_t layout);
  void copy_pageable(const std::byte* from, std::byte* to, std::size_t size);
  void flush();

  Gpu& gpu_;
  Stream stream_;
  Waiter waiter_;
  std::vector<Move> moves_;
  std::vector<Layout> layouts_;
  std::vector<std::pair<std::size_t, std::size_t>> layout_of_;  // positions in moves_ and layouts_
  std::vector<Memory> kept_;
  bool busy_ = false;
};

}  // namespace dictcomm::detail
