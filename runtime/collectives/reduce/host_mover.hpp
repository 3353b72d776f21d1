#pragma once
#include <vector>

#include "base/scratch.hpp"
#include "runtime/collectives/reduce/chunk_mover.hpp"
#include "runtime/core/group.hpp"

namespace dictcomm::detail {

/// Chunks in host memory, over the group's transport.
class HostMover final : public ChunkMover {
 public:
  /// Readies it for one reduction.
  Traits start(Group& group, Findings& findings);

  std::byte* allocate(std::size_t size) override { return scratch_.take(size); }
  void begin() override;
  void send(int peer, std::span<const ByteView> parts) override;
  // Results are copied in, and never received where they belong: a transfer could outlive a failed call.
  void fetch(int peer, std::size_t size, ByteView& view) override;
  void wait() override;
  void fold(const Fold& fold) override;
  void trace(const Segment& segment, const std::byte* results) override;
  void copy(const std::byte* from, std::byte* to, std::size_t size) override;
  void finish() override { scratch_.release(); }

 private:
  Group* group_ = nullptr;
  Findings* findings_ = nullptr;
  bool has_posted_ = false;
  std::vector<ByteView> padded_;
  Scratch scratch_;
};

}  // namespace dictcomm::detail
