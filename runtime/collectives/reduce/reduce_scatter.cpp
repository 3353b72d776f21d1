#include "runtime/collectives/reduce/reduce_scatter.hpp"

#include <algorithm>

#include "base/copy.hpp"

namespace dictcomm::detail {

void ReduceScatter::run(Group& group, std::span<const TensorJob> jobs, Findings& findings) {
  const int me = group.rank();
  const auto ranks = static_cast<std::size_t>(group.size());
  // A rank holds two chunks for each peer at once, so in a large world they shrink.
  const SharedSettings& settings = group.settings();
  std::size_t largest = settings.chunk_bytes * 8 / std::max<std::size_t>(ranks, 8);
  largest = std::min(largest, group.best_fetch_bytes());
  ChunkCutter cutter(jobs, ranks, settings.eager_bytes, largest);
  incoming_.resize(ranks);
  reduced_.resize(ranks);
  for (Chunk& chunk : reduced_) chunk.clear();
  inputs_.resize(ranks);
  results_.resize(ranks);
  operands_.resize(ranks);

  for (bool more = true; more; std::swap(incoming_, reduced_)) {
    more = cutter.cut(incoming_);
    group.release();
    for (int step = 1; step < group.size(); ++step) post(group, (me + step) % group.size());
    group.wait();
    // Results are copied in, and never received there: a transfer could outlive a failed call.
    for (int peer = 0; peer < group.size(); ++peer) {
      if (peer == me) continue;
      lay_out(reduced_[peer], kResults, [&](const Segment& segment, std::size_t offset, std::size_t length) {
        copy_bytes(segment.output(), results_[peer].data() + offset, length);
      });
    }
    for_each_segment(incoming_[me], me, inputs_, operands_, [&](const Segment& segment, auto operands) {
      reduce_elements(*segment.job, operands, segment.first, segment.count, segment.output(), findings);
    });
  }
}

void ReduceScatter::post(Group& group, int peer) {
  static constexpr std::byte kPadding[kElementAlignment]{};
  const auto send = [&](const Chunk& chunk, int rank) {
    parts_.clear();
    std::size_t end = 0;
    lay_out(chunk, rank, [&](const Segment& segment, std::size_t offset, std::size_t length) {
      if (offset != end) parts_.emplace_back(kPadding, offset - end);
      parts_.emplace_back(rank == kResults ? segment.output() : segment.input(), length);
      end = offset + length;
    });
    if (end != 0) group.send(peer, parts_);
  };
  const auto fetch = [&](const Chunk& chunk, int rank, ByteView& view) {
    if (const std::size_t size = message_bytes(chunk, rank); size != 0) group.fetch(peer, size, view);
  };
  const int me = group.rank();
  send(reduced_[me], kResults);
  send(incoming_[peer], me);
  fetch(reduced_[peer], kResults, results_[peer]);
  fetch(incoming_[me], peer, inputs_[peer]);
}

}  // namespace dictcomm::detail
