// An exchange's device tensors. Those of one part travel packed, as one message.
#include <numeric>

#include "runtime/collectives/exchange.hpp"
#include "runtime/device/tensor_moves.hpp"

namespace dictcomm::detail {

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

/// A part for all enters each host once, at its carrier there, which hands it on. That takes a device of its own.
void Exchange::move_device_tensors(const Job& job) {
  DeviceLink* link = devices_.link();
  if (link == nullptr) return;
  const Hosts& hosts = job.group.hosts();
  const bool has_carriers = job.pattern.is_common() && hosts.are_nested() && link->all_have_devices();
  const auto sender = [&](int origin, int receiver) {
    const std::span<const int> ranks = hosts.ranks_on(hosts.of(receiver));
    if (!has_carriers || hosts.of(origin) == hosts.of(receiver)) return origin;
    const int carrier = ranks[hosts.position(origin) % ranks.size()];
    return carrier == receiver ? origin : carrier;
  };
  const int me = job.group.rank();
  const auto transfer = [&](std::span<const int> origins, bool is_handed_on) {
    std::vector<DeviceMessage> outgoing;
    std::vector<DeviceMessage> incoming;
    std::size_t largest = 0;  // all ranks know it, where only the two ends of a part know its own size
    for (const int origin : origins) {
      if (!job.pattern.gives(origin)) continue;
      largest = std::max(largest, offers_[origin].total.largest_device_bytes);
      const auto is_step = [&](int from, int to) {
        return from != to && to != origin && job.pattern.receives(to) && (from != origin) == is_handed_on &&
               sender(origin, to) == from;
      };
      const auto add = [](std::vector<DeviceMessage>& messages, int peer, const auto& part) {
        if (part.sizes.device_bytes != 0)
          messages.push_back({peer, {part.packed.get(), part.sizes.device_bytes}, part.packed});
      };
      if (is_step(sender(origin, me), me)) add(incoming, sender(origin, me), incoming_[origin]);
      for (int peer = 0; (origin == me || is_handed_on) && peer < job.group.size(); ++peer) {
        if (is_step(me, peer))
          origin == me ? add(outgoing, peer, part_for(job, peer)) : add(outgoing, peer, incoming_[origin]);
      }
    }
    if (largest != 0) link->transfer(outgoing, incoming, largest);
  };

  std::vector<int> all(job.group.size());
  std::iota(all.begin(), all.end(), 0);
  transfer(all, false);
  // A transfer has one message for each pair, so no rank may carry for two of its origins.
  std::size_t most = all.size();
  for (int host = 0; host < hosts.count(); ++host) {
    if (hosts.ranks_on(host).size() > 1) most = std::min(most, hosts.ranks_on(host).size());
  }
  for (int host = 0; has_carriers && host < hosts.count(); ++host) {
    const std::span<const int> origins = hosts.ranks_on(host);
    for (std::size_t at = 0; at < origins.size(); at += most)
      transfer(origins.subspan(at, std::min(most, origins.size() - at)), true);
  }
}

void Exchange::place(const Job& job, std::span<Value* const> misplaced) {
  if (misplaced.empty()) return;
  Queue queue = devices_.queue(job.options.stream, job.options.allocator);
  relocate(queue, misplaced, job.options.place == Place::device ? queue.gpu().device() : Device());
}

}  // namespace dictcomm::detail
