#include "runtime/collectives/reduce/host_mover.hpp"

#include "base/copy.hpp"

namespace dictcomm::detail {

ChunkMover::Traits HostMover::start(Group& group, Findings& findings) {
  group_ = &group;
  findings_ = &findings;
  // A rank holds two chunks for each peer at once, so in a large world they shrink.
  const SharedSettings& settings = group.settings();
  std::size_t largest = std::min(settings.chunk_bytes * 8 / std::max(group.size(), 8), group.best_fetch_bytes());
  // Between hosts, the steps within them overlap with the network, except for the first slab's and the last one's.
  if (group.hosts().are_nested()) largest = std::min(largest, settings.chunk_bytes / 32);
  return {settings.eager_bytes, largest, true, true};
}

void HostMover::begin() {
  group_->release();
  has_posted_ = false;
}

void HostMover::send(int peer, std::span<const ByteView> parts) {
  static constexpr std::byte kPadding[kElementAlignment]{};
  padded_.clear();
  std::size_t gap = 0;
  for (const ByteView part : parts) {
    if (gap != 0) padded_.emplace_back(kPadding, gap);
    padded_.push_back(part);
    gap = -part.size() % kElementAlignment;
  }
  group_->send(peer, padded_);
  has_posted_ = true;
}

void HostMover::fetch(int peer, std::size_t size, ByteView& view) {
  group_->fetch(peer, size, view);
  has_posted_ = true;
}

void HostMover::wait() {
  if (has_posted_) group_->wait();
}

void HostMover::fold(const Fold& fold) {
  const Segment& segment = fold.segment;
  if (fold.is_flat)
    return reduce_elements(*segment.job, fold.inputs, segment.first, segment.count, fold.output, *findings_);
  reduce_subtrees(*segment.job, {fold.step.bounds, fold.inputs, fold.step.depth == 0}, segment.first, segment.count,
                  fold.output, *findings_);
}

void HostMover::trace(const Segment& segment, const std::byte* results) {
  trace_non_finite(*segment.job, group_->rank(), segment.first, segment.count, results, *findings_);
}

void HostMover::copy(const std::byte* from, std::byte* to, std::size_t size) { copy_bytes(to, from, size); }

}  // namespace dictcomm::detail
