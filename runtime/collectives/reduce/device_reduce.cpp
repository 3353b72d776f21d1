#include "runtime/collectives/reduce/device_reduce.hpp"

#include <bit>

#include "runtime/collectives/reduce/chunks.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

// Each round costs launches and waits, so chunks are as large as scratch memory sensibly allows.
constexpr std::size_t kChunksPerRound = 128;

std::size_t largest_chunk(const Group& group) { return kChunksPerRound * group.settings().chunk_bytes / group.size(); }

std::size_t slot_bytes(std::size_t chunk_bytes) { return round_up(chunk_bytes, Reservation::kAlignment); }

/// One for each rank's inputs to this rank's chunk, where its own slot takes the results instead. One more for each
/// peer's chunk: first this rank's inputs to it, and then its results.
std::size_t slot_count(int ranks) { return 2 * static_cast<std::size_t>(ranks) - 1; }

/// Appends the contributors among the ranks from `low` up to `high`, in the tree's order. False if there are none.
bool add_operands(const TensorJob& job, std::span<const std::byte* const> inputs, unsigned low, unsigned high,
                  std::vector<Operand>& out) {
  if (high - low == 1) {
    if (job.weights[low] != 0) out.push_back({inputs[low], job.weights[low], 0});
    return job.weights[low] != 0;
  }
  const unsigned middle = tree_split(low, high);
  const bool left = add_operands(job, inputs, low, middle, out);
  const bool right = add_operands(job, inputs, middle, high, out);
  if (left && right) ++out.back().merges;
  return left || right;
}

class RoundReducer {
 public:
  RoundReducer(const Group& group, DeviceLink* link, Queue& queue, std::size_t chunk_bytes)
      : me_(group.rank()),
        size_(group.size()),
        link_(link),
        queue_(queue),
        chunk_bytes_(chunk_bytes),
        slots_(queue.scratch(slot_count(size_) * slot_bytes(chunk_bytes))) {}

  void run(const Round& round, Findings& findings) {
    std::vector<DeviceMessage> sends;
    std::vector<DeviceMessage> inputs;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == me_) continue;
      add_message(inputs, peer, peer, message_bytes(round[me_], peer));
      std::byte* const packed = add_message(sends, peer, slot_for_chunk(peer), message_bytes(round[peer], me_));
      lay_out(round[peer], me_, [&](const Segment& segment, std::size_t offset, std::size_t length) {
        queue_.move(segment.input(), packed + offset, length);
      });
    }
    transfer(sends, inputs);

    std::vector<DeviceMessage> mine;
    reduce(round[me_], inputs, add_message(mine, me_, me_, message_bytes(round[me_], kResults)), findings);

    sends.clear();
    std::vector<DeviceMessage> results;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == me_) continue;
      add_message(results, peer, slot_for_chunk(peer), message_bytes(round[peer], kResults));
      if (!mine.empty()) sends.push_back({peer, mine[0].bytes, mine[0].owner});
    }
    transfer(sends, results);
    results.insert(results.end(), mine.begin(), mine.end());
    queue_.keep(slots_);
    for (const DeviceMessage& message : results) {
      const std::byte* const packed = message.bytes.data();
      lay_out(round[message.peer], kResults, [&](const Segment& segment, std::size_t offset, std::size_t length) {
        queue_.move(packed + offset, segment.output(), length);
      });
    }
    queue_.finish();
  }

 private:
  int slot_for_chunk(int peer) const { return size_ + peer - (peer > me_ ? 1 : 0); }

  /// Adds one unless it is empty, and gives its place.
  std::byte* add_message(std::vector<DeviceMessage>& messages, int peer, int slot, std::size_t size) {
    std::byte* const data = queue_.keep(slots_) + slot * slot_bytes(chunk_bytes_);
    if (size != 0) messages.push_back({peer, {data, round_up(size, sizeof(Words))}, slots_});
    return data;
  }

  void transfer(DeviceMessages sends, DeviceMessages receives) {
    queue_.finish();  // UCX waits for no stream
    if (link_ != nullptr) link_->transfer(sends, receives, round_up(chunk_bytes_, sizeof(Words)));
  }

  void reduce(const Chunk& chunk, DeviceMessages messages, std::byte* output, Findings& findings) {
    std::vector<ByteView> inputs(size_);
    for (const DeviceMessage& message : messages) inputs[message.peer] = message.bytes;
    std::vector<const std::byte*> operands(size_);
    std::vector<Queue::Reduction> reductions;
    for_each_segment(chunk, me_, inputs, operands, [&](const Segment& segment, auto elements) {
      const TensorJob& job = *segment.job;
      reductions.push_back(
          {{.recipe = job.recipe, .output = output, .denominator = job.denominator, .add_zero = job.add_zero},
           segment.count,
           {}});
      add_operands(job, elements, 0, size_, reductions.back().operands);
      output += round_up(message_bytes(segment, kResults), kElementAlignment);
    });
    const Memory flags = queue_.reduce(reductions);
    queue_.finish();
    for (std::size_t i = 0; i < chunk.size(); ++i) {
      const TensorJob& job = *chunk[i].job;
      const std::uint8_t* found = reductions[i].found;
      for (int rank = 0; rank < size_; ++rank) {
        if (job.weights[rank] != 0 && *found++ != 0) findings.non_finite_sources.emplace(job.field, rank);
      }
      if (*found != 0) findings.overflows.insert(job.field);
    }
  }

  int me_;
  int size_;
  DeviceLink* link_;
  Queue& queue_;
  std::size_t chunk_bytes_;
  Memory slots_;
};

}  // namespace

void reduce_on_device(Group& group, DeviceLink* link, Queue& queue, std::span<const TensorJob> jobs,
                      Findings& findings) {
  const auto ranks = static_cast<std::size_t>(group.size());
  ChunkCutter cutter(jobs, ranks, 0, largest_chunk(group));
  RoundReducer reducer(group, link, queue, cutter.chunk_bytes());
  for (Round round(ranks); cutter.cut(round);) reducer.run(round, findings);
}

std::size_t round_room(const Group& group, std::size_t cost) {
  const std::size_t chunk_bytes = ChunkCutter::chunk_bytes_for(cost, group.size(), 0, largest_chunk(group));
  return slot_count(group.size()) * slot_bytes(chunk_bytes);
}

std::vector<bool> finite_on_device(Queue& queue, TensorList tensors) {
  const std::vector<Tensor> contiguous = contiguous_on_device(queue, tensors);
  std::vector<Queue::Reduction> scans;
  scans.reserve(contiguous.size());
  for (const Tensor& tensor : contiguous) {
    scans.push_back(
        {{.recipe = recipe_for(tensor.dtype(), Op::sum, false, false)}, tensor.numel(), {{data_of(tensor), 1, 0}}});
  }
  const Memory flags = queue.reduce(scans);
  queue.finish();
  std::vector<bool> finite;
  finite.reserve(scans.size());
  for (const Queue::Reduction& scan : scans) finite.push_back(scan.count == 0 || scan.found[0] == 0);
  return finite;
}

}  // namespace dictcomm::detail
