#include "runtime/device/peer_arenas.hpp"

#include <algorithm>

namespace dictcomm::detail {

PeerArenas::PeerArenas(Group& group, Gpu& gpu, Memory own, Probe& probe, std::uint64_t nonce)
    : group_(group),
      gpu_(gpu),
      own_(std::move(own)),
      disposal_(&gpu.api()),
      stream_(gpu.api()),
      verdict_(agree(map() ? Verdict::direct : Verdict::cannot_start)) {
  for (int shift = 1; shift < group.size() && verdict_ == Verdict::direct; ++shift)
    verdict_ = try_pairs(probe, shift, nonce + shift);
}

bool PeerArenas::map() {
  Accelerator& api = gpu_.api();
  for (const ByteView handle : group_.share(api.export_memory(own_.get()))) {
    if (std::ssize(arenas_) == group_.rank()) {
      arenas_.push_back(own_.get());
      continue;
    }
    std::byte* const theirs = arenas_.emplace_back(api.import_memory(handle));
    if (theirs != nullptr) disposal_.add(Memory(theirs, [&api](std::byte* data) { api.close_import(data); }));
  }
  return std::ranges::count(arenas_, nullptr) == 0;
}

/// Each rank reads the pattern of the one `shift` before it, or as much of that as an arena holds at a time.
Verdict PeerArenas::try_pairs(Probe& probe, int shift, std::uint64_t nonce) {
  const int to = (group_.rank() + shift) % group_.size();
  const int from = (group_.rank() + group_.size() - shift) % group_.size();
  const std::size_t room = arena_bytes(group_.settings());
  probe.prepare(to, from, nonce);
  const auto [source, target] = probe.whole();
  for (std::size_t at = 0; at < source.bytes.size(); at += room) {
    const std::size_t size = std::min(room, source.bytes.size() - at);
    Queue queue(gpu_, stream_.get(), group_.waiter());
    queue.move(source.bytes.data() + at, queue.keep(own_), size);
    queue.keep(source.owner);
    queue.finish();
    group_.synchronise();
    queue.move(arenas_[from], target.bytes.data() + at, size);
    queue.keep(target.owner);
    const bool has_ended = queue.finish_within(group_.world().settings.device_timeout);
    if (agree(has_ended ? Verdict::direct : Verdict::nothing_arrived) != Verdict::direct)
      return Verdict::nothing_arrived;
  }
  return agree(probe.judge());
}

Verdict PeerArenas::agree(Verdict mine) {
  for (const ByteView theirs : group_.share(std::as_bytes(std::span(&mine, 1)))) {
    if (const Verdict found = ByteReader(theirs).get_enum(Verdict::nothing_arrived); found != Verdict::direct)
      return found;
  }
  return Verdict::direct;
}

}  // namespace dictcomm::detail
