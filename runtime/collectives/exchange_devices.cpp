// An exchange's device tensors. Those of one part travel packed, as one message.
#include "runtime/collectives/carriers.hpp"
#include "runtime/collectives/exchange.hpp"
#include "runtime/device/tensor_moves.hpp"

namespace dictcomm::detail {
namespace {

template <class Part>
void add_message(std::vector<DeviceMessage>& messages, int peer, const Part& part) {
  if (part.sizes.device_bytes != 0)
    messages.push_back({peer, {part.packed.get(), part.sizes.device_bytes}, part.packed});
}

}  // namespace

/// Packs this rank's, with one kernel, and finds room for the others'. If a rank cannot, all fail.
void Exchange::make_room_on_device(const Job& job) {
  const int me = job.group.rank();
  const Pattern& pattern = job.pattern;
  devices_.link(job.call, job.options.stream);
  job.call.vote([&] {
    std::optional<Queue> queue;
    if (devices_.gpu() != nullptr) queue.emplace(devices_.queue(job.options.stream, job.options.allocator));
    for (int rank = 0; rank < job.group.size(); ++rank) {
      IncomingPart& part = incoming_[rank];
      if (!pattern.sends(rank, me) || part.sizes.device_tensors == 0) continue;
      part.packed = queue ? queue->result(part.sizes.device_bytes) : allocate_buffer(part.sizes.device_bytes);
    }
    if (!queue) return;
    const std::span<OutgoingPart> parts = pattern.gives(me) ? outgoing_ : std::span<OutgoingPart>();
    for (OutgoingPart& part : parts) {
      const bool is_kept = pattern.receives(me) && &part == &part_for(job, me);
      if (part.sizes.device_bytes != 0)
        part.packed = is_kept ? incoming_[me].packed : queue->scratch(part.sizes.device_bytes);
    }
    bool has_packed = false;
    for (const OutgoingPart& part : parts) {
      if (part.packed) pack_on_device(*queue, part.device_tensors, queue->keep(part.packed));
      has_packed |= part.packed != nullptr;
    }
    has_packed ? queue->finish() : queue->share_results();  // the link has streams of its own
  });
}

void Exchange::move_device_tensors(const Job& job) {
  DeviceLink* link = devices_.link();
  if (link == nullptr) return;
  // To hand a part on takes a device.
  const Carriers carriers(job.group.hosts(), job.pattern.is_common() && link->all_have_devices());
  const int me = job.group.rank();
  for (const Carriers::Turn& turn : carriers.turns(job.group.size())) {
    std::vector<DeviceMessage> outgoing;
    std::vector<DeviceMessage> incoming;
    std::size_t largest = 0;  // all ranks know it, where only the two ends of a part know its own size
    for (const int origin : turn.origins) {
      if (!job.pattern.gives(origin)) continue;
      largest = std::max(largest, offers_[origin].total.largest_device_bytes);
      if (const int sender = carriers.sender(turn, origin, me); sender >= 0 && job.pattern.receives(me))
        add_message(incoming, sender, incoming_[origin]);
      for (int peer = 0; (origin == me || turn.is_handed_on) && peer < job.group.size(); ++peer) {
        if (!job.pattern.receives(peer) || carriers.sender(turn, origin, peer) != me) continue;
        origin == me ? add_message(outgoing, peer, part_for(job, peer))
                     : add_message(outgoing, peer, incoming_[origin]);
      }
    }
    if (largest != 0) link->transfer(outgoing, incoming, largest);
  }
}

void Exchange::place(const Job& job, std::span<Value* const> misplaced) {
  if (misplaced.empty()) return;
  Queue queue = devices_.queue(job.options.stream, job.options.allocator);
  relocate(queue, misplaced, job.options.place == Place::device ? queue.gpu().device() : Device());
}

}  // namespace dictcomm::detail
