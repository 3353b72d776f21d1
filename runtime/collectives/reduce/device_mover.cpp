// Chunks in device memory. A round takes one wait for the device: the last round's work and this one's packing go into
// the stream together.
//
// Where kernels may read the peers' arenas, nothing is sent. A rank packs into its arena, and its peers' kernels fold
// or copy from there. Both sides take checksums on the way, which are compared in the next round. Until then the
// senders keep their messages, and folds their inputs. So work that has read damaged data is done again, after a
// transfer.
#include "runtime/collectives/reduce/device_mover.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace dictcomm::detail {
namespace {

/// Each round costs launches and a wait, so a slab is all that the arena holds.
ChunkMover::Traits traits_of(const Group& group) {
  return {0, arena_bytes(group.settings()) / group.size(), false, false};
}

bool is_same(ByteView a, ByteView b) { return a.data() == b.data() && a.size() == b.size(); }

/// Appends the contributors among a step's subtrees from `first` up to `last`, in the tree's order. False if there are
/// none.
bool add_operands(const Fold& fold, std::size_t first, std::size_t last, std::vector<Operand>& out) {
  const std::vector<int>& bounds = fold.step.bounds;
  if (last - first == 1) {
    const bool is_rank = fold.step.is_rank(first);
    if (fold.inputs[first] == nullptr) return false;
    out.push_back({.elements = fold.inputs[first],
                   .weight = is_rank ? fold.segment.job->weights[bounds[first]] : 1,
                   .is_wide = !is_rank});
    return true;
  }
  const std::size_t middle = subtree_split(bounds, first, last);
  const bool left = add_operands(fold, first, middle, out);
  const bool right = add_operands(fold, middle, last, out);
  if (left && right) ++out.back().merges;
  return left || right;
}

class DeviceMover final : public ChunkMover {
 public:
  DeviceMover(Group& group, const ReduceSchedule& schedule, std::size_t slab_bytes, DeviceLink* link, Queue& queue,
              Findings& findings)
      : group_(group),
        link_(link),
        queue_(queue),
        findings_(findings),
        chunk_bytes_(schedule.is_flat() ? slab_bytes / group.size() : 0),
        arenas_(link != nullptr && schedule.is_flat() ? link->arenas() : std::span<std::byte* const>()),
        outbox_(take(schedule.most_traffic(slab_bytes))),
        inbox_(take(schedule.most_traffic(slab_bytes))),
        expected_(arenas_.size()) {}

  std::byte* allocate(std::size_t size) override { return take(size).get(); }

  void begin() override { next_ = {}; }

  void send(int peer, std::span<const ByteView> parts) override {
    Message& message = message_for(next_.sends, peer);
    message.parts.insert(message.parts.end(), parts.begin(), parts.end());
    for (const ByteView part : parts) message.bytes += round_up(part.size(), sizeof(Words));
  }

  void fetch(int peer, std::size_t size, ByteView& view) override {
    Message& message = message_for(next_.receives, peer);
    next_.views.push_back({peer, message.bytes, size, &view});
    message.bytes += round_up(size, sizeof(Words));
  }

  void wait() override {
    lay_out(next_);
    complete();
    last_ = std::move(next_);
    if (arenas_.empty() && link_ != nullptr) transfer(&DeviceLink::transfer);
    for (const View& each : last_.views)
      *each.view = {inbox_.get() + message_for(last_.receives, each.peer).offset + each.offset, each.size};
  }

  void fold(const Fold& fold) override {
    const TensorJob& job = *fold.segment.job;
    const bool is_last = fold.step.depth == 0;
    Queue::Reduction& reduction = reductions_.emplace_back(Queue::Reduction{{.recipe = job.recipe,
                                                                             .output = fold.output,
                                                                             .denominator = job.denominator,
                                                                             .add_zero = is_last && job.add_zero,
                                                                             .stays_wide = !is_last},
                                                                            fold.segment.count,
                                                                            {}});
    add_operands(fold, 0, fold.inputs.size(), reduction.operands);
    Suspects& suspects = suspects_.emplace_back(Suspects{job.field, {}});
    for (int rank = 0; fold.is_flat && rank < group_.size(); ++rank) {
      if (job.weights[rank] != 0) suspects.ranks.push_back(rank);
    }
  }

  void trace(const Segment& segment, const std::byte* results) override {
    reductions_.push_back(
        {{.recipe = segment.job->recipe, .gate = results}, segment.count, {{.elements = segment.input()}}});
    suspects_.push_back({segment.job->field, {group_.rank()}});
  }

  void copy(const std::byte* from, std::byte* to, std::size_t size) override { copies_.push_back({{from, size}, to}); }

  void finish() override {
    begin();
    complete();
  }

 private:
  /// All that goes to one peer in a round, or comes from it.
  struct Message {
    int peer;
    std::vector<ByteView> parts{};
    std::size_t bytes = 0;
    std::size_t offset = 0;         // in the outbox or the inbox
    std::size_t in_arena = 0;       // of its sender
    const Message* twin = nullptr;  // an earlier one with the same parts, whose place it shares
    std::uint64_t checksum = 0;
  };
  struct View {
    int peer;
    std::size_t offset;  // in its message
    std::size_t size;
    ByteView* view;
  };
  struct Round {
    std::vector<Message> sends;
    std::vector<Message> receives;
    std::vector<View> views;
  };
  /// Who a reduction's operands are, where that tells the sources of a non-finite result.
  struct Suspects {
    std::uint32_t field;
    std::vector<int> ranks;
  };

  Memory take(std::size_t size) { return size != 0 ? memory_.emplace_back(queue_.scratch(size)) : nullptr; }

  static Message& message_for(std::vector<Message>& messages, int peer) {
    const auto found = std::ranges::find(messages, peer, &Message::peer);
    return found != messages.end() ? *found : messages.emplace_back(Message{peer});
  }

  /// Peers are still reading the last round's messages, so rounds take turns at the two ends of the arena.
  void lay_out(Round& round) {
    std::size_t end = 0;
    for (Message& message : round.receives) message.offset = std::exchange(end, end + message.bytes);
    end = 0;
    for (Message& message : round.sends) {
      const Message& first = round.sends[0];
      if (&message != &first && std::ranges::equal(message.parts, first.parts, is_same)) message.twin = &first;
      message.offset = message.twin != nullptr ? first.offset : std::exchange(end, end + message.bytes);
    }
    const std::size_t start = rounds_++ % 2 == 0 ? 0 : arena_bytes(group_.settings()) - end;
    for (Message& message : round.sends) message.in_arena = start + message.offset;
  }

  /// Does the work on the last round's messages, and packs the next one's.
  void complete() {
    Memory flags = run();
    if (!arenas_.empty() && !compare_checksums()) {
      for (const Message& message : last_.sends) {
        if (message.twin == nullptr)
          queue_.move(own_arena() + message.in_arena, outbox_.get() + message.offset, message.bytes);
      }
      drain();
      arenas_ = {};
      transfer(&DeviceLink::transfer_again);
      flags = run();
    }
    for (std::size_t i = 0; i < launched_.size(); ++i) {
      const auto& [field, ranks] = suspects_[i];
      for (std::size_t k = 0; k < ranks.size(); ++k) {
        if (launched_[i].found[k] != 0) findings_.non_finite_sources.emplace(field, ranks[k]);
      }
      if (launched_[i].found[launched_[i].operands.size()] != 0) findings_.overflows.insert(field);
    }
    reductions_.clear();
    suspects_.clear();
    copies_.clear();
  }

  Memory run() {
    for (const Memory& memory : memory_) queue_.keep(memory);
    received_ = 0;
    launched_ = reductions_;
    for (Queue::Reduction& reduction : launched_) {
      for (Operand& operand : reduction.operands) {
        const auto [place, position] = in_peer_arena(operand.elements);
        if (place == nullptr) continue;
        operand.elements = place;
        operand.position = position;
        reduction.checksum = &received_;
      }
    }
    Memory flags = queue_.reduce(launched_);
    for (const auto& [from, to] : copies_) {
      const auto [place, position] = in_peer_arena(from.data());
      place != nullptr ? queue_.summed_move({place, from.size()}, to, position, received_)
                       : queue_.move(from.data(), to, from.size());
    }
    queue_.flush();  // what is packed may be among those
    for (Message& message : next_.sends) {
      if (message.twin == nullptr) pack(message);
    }
    drain();
    return flags;
  }

  void pack(Message& message) {
    std::size_t at = 0;
    for (const ByteView part : message.parts) {
      const std::size_t in_arena = message.in_arena + at;
      arenas_.empty() ? queue_.move(part.data(), outbox_.get() + message.offset + at, part.size())
                      : queue_.summed_move(part, own_arena() + in_arena, in_arena / sizeof(Words), message.checksum);
      at += round_up(part.size(), sizeof(Words));
    }
  }

  /// A kernel that reads a peer's memory gets less time than the caller's own work may take. So the first round sees
  /// that end, even on a rank with nothing to pack.
  void drain() {
    if (!arenas_.empty() && !std::exchange(has_drained_, true)) queue_.drain();
    if (arenas_.empty() || last_.receives.empty()) return queue_.finish();
    if (queue_.finish_within(group_.world().settings.device_timeout)) return;
    const int rank = group_.world().outer(group_.rank());
    throw Error(Errc::device,
                fmt::format("reading the other GPUs never finished on rank {}; {}, or set DICTCOMM_DEVICE_PATH=staged",
                            rank, kFaultyLinkAdvice),
                {rank});
  }

  std::byte* own_arena() const { return arenas_[group_.rank()]; }

  /// Where something that would be in the inbox lies instead, and its position for the checksum; or null.
  std::pair<const std::byte*, std::uint64_t> in_peer_arena(const std::byte* data) const {
    for (std::size_t i = 0; !arenas_.empty() && i < last_.receives.size(); ++i) {
      const Message& message = last_.receives[i];
      const std::byte* const start = inbox_.get() + message.offset;
      if (std::less()(data, start) || !std::less()(data, start + message.bytes)) continue;
      const std::size_t at = message.in_arena + (data - start);
      return {arenas_[message.peer] + at, at / sizeof(Words)};
    }
    return {};
  }

  /// Whether all ranks have read what the last round's senders had packed. It also tells where the next one's lies.
  bool compare_checksums() {
    struct Notice {
      std::uint64_t peer, in_arena, checksum;
    };
    ByteWriter mine;
    mine.put(received_);
    for (const Message& message : next_.sends) {
      mine.put(Notice{static_cast<std::uint64_t>(message.peer), message.in_arena,
                      (message.twin != nullptr ? *message.twin : message).checksum});
    }
    const std::vector<std::uint64_t> due = std::exchange(expected_, std::vector<std::uint64_t>(expected_.size()));
    bool is_intact = true;
    int sender = 0;
    for (const ByteView theirs : group_.share(mine.view())) {
      ByteReader reader(theirs);
      is_intact &= reader.get<std::uint64_t>() == due[sender];
      while (reader.left() != 0) {
        const auto notice = reader.get<Notice>();
        expected_.at(notice.peer) += notice.checksum;
        if (std::cmp_not_equal(notice.peer, group_.rank())) continue;
        Message& message = message_for(next_.receives, sender);
        if (notice.in_arena > arena_bytes(group_.settings()) - message.bytes)
          throw_corrupt("a chunk lies outside its sender's arena");
        message.in_arena = notice.in_arena;
        group_.totals().bytes_received += message.bytes;
      }
      ++sender;
    }
    for (const Message& message : next_.sends) group_.totals().bytes_sent += message.bytes;
    return is_intact;
  }

  /// The last round's messages, from the outbox to the inbox.
  void transfer(void (DeviceLink::*how)(DeviceMessages, DeviceMessages, std::size_t)) {
    const auto list = [](const std::vector<Message>& messages, const Memory& box) {
      std::vector<DeviceMessage> listed;
      listed.reserve(messages.size());
      for (const Message& each : messages) listed.push_back({each.peer, {box.get() + each.offset, each.bytes}, box});
      return listed;
    };
    std::size_t largest = chunk_bytes_;
    if (largest == 0) {
      for (const Message& message : last_.sends) largest = std::max(largest, message.bytes);
      const std::size_t own = largest;
      for (const ByteView theirs : group_.share(std::as_bytes(std::span(&own, 1))))
        largest = std::max(largest, ByteReader(theirs).get<std::size_t>());
    }
    (link_->*how)(list(last_.sends, outbox_), list(last_.receives, inbox_), largest);
  }

  Group& group_;
  DeviceLink* link_;  // null in a world of one
  Queue& queue_;
  Findings& findings_;
  std::size_t chunk_bytes_;             // the largest message, where all ranks know that; otherwise 0
  std::span<std::byte* const> arenas_;  // empty unless kernels read them
  std::vector<Memory> memory_;
  Memory outbox_;
  Memory inbox_;

  Round last_;
  Round next_;
  std::size_t rounds_ = 0;
  bool has_drained_ = false;
  std::uint64_t received_ = 0;           // the checksum of all that the work has read of the peers'
  std::vector<std::uint64_t> expected_;  // what that must be, on each rank

  // The work on the last round's messages, as if they were in the inbox.
  std::vector<Queue::Reduction> reductions_;
  std::vector<Suspects> suspects_;
  std::vector<std::pair<ByteView, std::byte*>> copies_;
  std::vector<Queue::Reduction> launched_;
};

}  // namespace

void reduce_on_device(Group& group, ReduceScatter& steps, DeviceLink* link, Queue& queue,
                      std::span<const TensorJob> jobs, Findings& findings) {
  const ChunkMover::Traits traits = traits_of(group);
  DeviceMover mover(group, steps.schedule(group), steps.slab_bytes(group, jobs, traits), link, queue, findings);
  steps.run(group, jobs, mover, traits);
}

std::size_t device_reduce_room(const Group& group, ReduceScatter& steps, std::size_t cost) {
  if (cost == 0) return 0;
  const std::size_t slab_bytes = SlabCutter::slab_bytes_for(cost, group.size(), 0, traits_of(group).largest_chunk);
  return 2 * steps.schedule(group).most_traffic(slab_bytes) + steps.room(group, slab_bytes);
}

}  // namespace dictcomm::detail
