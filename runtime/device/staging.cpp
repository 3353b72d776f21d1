#include "runtime/device/staging.hpp"

#include <sys/mman.h>

#include <algorithm>

namespace dictcomm::detail {
namespace {

/// Four chunks are under way at a time, shared among the peers.
std::size_t chunk_bytes(const Group& group) {
  constexpr std::size_t kAlignment = 256;
  return std::max(4 * group.settings().chunk_bytes / (group.size() - 1) / kAlignment, std::size_t{1}) * kAlignment;
}

}  // namespace

Staging::Staging(Group& group, Gpu* gpu)
    : group_(group),
      gpu_(gpu),
      chunk_bytes_(chunk_bytes(group)),
      box_bytes_(kSlots * chunk_bytes_ * (group.size() - 1)),
      disposal_(gpu != nullptr ? &gpu->api() : nullptr),
      peer_outboxes_(group.size()),
      mapped_by_(group.size()) {
  map_outboxes();
  if (gpu == nullptr) return;
  if (outbox_ == nullptr) outbox_ = disposal_.add(gpu->pinned(box_bytes_));
  out_stream_.emplace(gpu->api());
  in_stream_.emplace(gpu->api());
}

Staging::~Staging() {
  if (gpu_ == nullptr) return;
  disposal_.add(std::move(inbox_));
  for (Memory& memory : in_flight_) disposal_.add(std::move(memory));
}

/// Shows UCX's shared memory at a second address, which can stay pinned after UCX has let go of its own. Null if that
/// fails, as copies would then block.
std::byte* Staging::pin(std::byte* shared) {
  if (shared == nullptr || gpu_ == nullptr) return shared;
  void* const alias = mremap(shared, 0, box_bytes_, MREMAP_MAYMOVE);
  if (alias == MAP_FAILED) return nullptr;
  const Memory mapped(static_cast<std::byte*>(alias), [size = box_bytes_](std::byte* data) { munmap(data, size); });
  if (!gpu_->api().pin({mapped.get(), box_bytes_})) return nullptr;
  return disposal_.add(Memory(mapped.get(), [&api = gpu_->api(), mapped](std::byte* data) { api.unpin(data); }));
}

void Staging::map_outboxes() {
  const World& world = group_.world();
  const auto is_neighbour = [&world](int rank) {
    return rank != world.rank && world.hosts[rank] == world.hosts[world.rank];
  };
  Transport::Mapping mine;
  if (gpu_ != nullptr && std::ranges::count(world.hosts, world.hosts[world.rank]) > 1)
    mine = group_.transport()->map(box_bytes_);
  outbox_ = pin(mine.data);
  const std::vector<ByteView> keys = group_.share(outbox_ != nullptr ? ByteView(mine.key) : ByteView());
  ByteWriter attached;
  for (int peer = 0; peer < world.size; ++peer) {
    if (is_neighbour(peer) && !keys[peer].empty())
      peer_outboxes_[peer] = pin(group_.transport()->attach(world.outer(peer), keys[peer]));
    if (peer_outboxes_[peer] != nullptr) attached.put(peer);
  }
  int peer = 0;
  for (const ByteView theirs : group_.share(attached.view())) {
    for (ByteReader reader(theirs); reader.left() != 0;)
      mapped_by_[peer] = reader.get<int>() == world.rank || mapped_by_[peer];
    ++peer;
  }
}

void Staging::transfer(DeviceMessages sends, DeviceMessages receives) {
  std::size_t longest = 0;
  for (const DeviceMessages messages : {sends, receives}) {
    for (const DeviceMessage& message : messages) {
      longest = std::max(longest, message.bytes.size());
      in_flight_.push_back(message.owner);
    }
  }
  if (longest == 0) return in_flight_.clear();
  lanes_.clear();
  for (const DeviceMessage& message : sends)
    lanes_.push_back(message.bytes.data() == sends[0].bytes.data() ? 0 : lanes_.size());
  tokens_.resize(receives.size());

  const std::size_t chunks = (longest + chunk_bytes_ - 1) / chunk_bytes_;
  if (!sends.empty()) copy_out(sends, 0);
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    if (!sends.empty()) {
      if (chunk + 1 < chunks) copy_out(sends, chunk + 1);
      group_.wait_until(copied_out_[chunk % kSlots]);
    }
    if (gpu_ != nullptr && chunk >= 2) group_.wait_until(copied_in_[(chunk - 2) % kSlots]);
    group_.release();
    post(sends, receives, chunk);
    post_acknowledgements(sends, receives, chunk);
    group_.wait();
    copy_in(receives, chunk);
  }
  if (gpu_ != nullptr) group_.wait_until(copied_in_[(chunks - 1) % kSlots]);
  in_flight_.clear();
  group_.release();
  post_acknowledgements(sends, receives, std::nullopt);
  group_.wait();
}

std::span<std::byte> Staging::chunk_of(const DeviceMessage& message, std::size_t chunk) const {
  const std::span<std::byte> rest = message.bytes.subspan(std::min(chunk * chunk_bytes_, message.bytes.size()));
  return rest.first(std::min(chunk_bytes_, rest.size()));
}

void Staging::copy_out(DeviceMessages sends, std::size_t chunk) {
  for (std::size_t i = 0; i < sends.size(); ++i) {
    const std::span<std::byte> bytes = chunk_of(sends[i], chunk);
    if (lanes_[i] == i && !bytes.empty())
      gpu_->api().copy(outbox_ + offset(i, chunk), bytes.data(), bytes.size(), out_stream_->get());
  }
  copied_out_[chunk % kSlots] = gpu_->api().end_of(out_stream_->get());
}

void Staging::post(DeviceMessages sends, DeviceMessages receives, std::size_t chunk) {
  for (std::size_t i = 0; i < sends.size(); ++i) {
    const ByteView bytes(outbox_ + offset(lanes_[i], chunk), chunk_of(sends[i], chunk).size());
    if (bytes.empty()) continue;
    group_.send(sends[i].peer, std::array{mapped_by_[sends[i].peer] ? std::as_bytes(std::span(&lanes_[i], 1)) : bytes});
  }
  for (std::size_t i = 0; i < receives.size(); ++i) {
    const int peer = receives[i].peer;
    const std::span<std::byte> bytes = chunk_of(receives[i], chunk);
    if (bytes.empty()) continue;
    if (peer_outboxes_[peer] != nullptr) {
      group_.fetch(peer, sizeof(std::uint64_t), tokens_[i]);
    } else if (gpu_ == nullptr) {
      group_.receive(peer, bytes, receives[i].owner);
    } else {
      if (!inbox_) inbox_ = gpu_->pinned(box_bytes_);
      group_.receive(peer, {inbox_.get() + offset(i, chunk), bytes.size()}, inbox_);
    }
  }
}

void Staging::copy_in(DeviceMessages receives, std::size_t chunk) {
  for (std::size_t i = 0; i < receives.size(); ++i) {
    const std::byte* const outbox = peer_outboxes_[receives[i].peer];
    const std::span<std::byte> bytes = chunk_of(receives[i], chunk);
    if (bytes.empty() || (outbox == nullptr && gpu_ == nullptr)) continue;
    const std::uint64_t lane = outbox != nullptr ? ByteReader(tokens_[i]).get<std::uint64_t>() : i;
    if (lane + 1 >= peer_outboxes_.size()) throw_corrupt("a staged chunk lies outside its sender's memory");
    const std::byte* from = (outbox != nullptr ? outbox : inbox_.get()) + offset(lane, chunk);
    if (gpu_ != nullptr) {
      gpu_->api().copy(bytes.data(), from, bytes.size(), in_stream_->get());
    } else {
      std::memcpy(bytes.data(), from, bytes.size());
    }
  }
  if (gpu_ != nullptr) copied_in_[chunk % kSlots] = gpu_->api().end_of(in_stream_->get());
}

/// Tells each sender whose outbox is read directly that all chunks up to `chunk` - 2 have been; without one, that all
/// have.
void Staging::post_acknowledgements(DeviceMessages sends, DeviceMessages receives, std::optional<std::size_t> chunk) {
  static constexpr std::byte kRead[1]{};
  const auto is_live = [&](const DeviceMessage& message) { return !chunk_of(message, chunk.value_or(0)).empty(); };
  for (const DeviceMessage& message : receives) {
    if (is_live(message) && peer_outboxes_[message.peer] != nullptr)
      group_.send(message.peer, std::array{ByteView(kRead)});
  }
  for (const DeviceMessage& message : sends) {
    if (is_live(message) && mapped_by_[message.peer]) group_.fetch(message.peer, sizeof kRead, acknowledgement_);
  }
}

}  // namespace dictcomm::detail
