#include "runtime/collectives/gather.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/copy.hpp"
#include "base/rank_list.hpp"
#include "runtime/device/tensor_moves.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

bool gives(const Call& call, int rank) { return !is_broadcast(call.identity().kind) || rank == call.identity().root; }

bool receives(const Call& call, int rank) {
  if (call.identity().kind == CallKind::broadcast_in_place) return rank != call.identity().root;
  return call.identity().kind != CallKind::gather || rank == call.identity().root;
}

bool stays_in_memory(const Group& group) { return group.is_mapped() || group.size() == 1; }

/// A message costs about what copying this many bytes twice does.
std::size_t detach_bytes(const SharedSettings& settings) { return settings.chunk_bytes / 16; }

}  // namespace

std::vector<Dict> Gatherer::run(Call& call, const std::function<const Dict&()>& input, const GatherOptions& options) {
  Group& group = call.group();
  whole_frame_ = {};
  std::optional<Dict> own;
  const auto payloads = call.open(
      [&](ByteWriter& message) {
        if (const int root = call.identity().root; (root < 0 || root >= group.size()) && !call.has_joined()) {
          throw Error(Errc::invalid_argument,
                      fmt::format("the root {} is not a rank from 0 to {}", root, group.size() - 1));
        }
        message.put(static_cast<std::uint8_t>(options.place));
        message.put_count(group.own_max_bytes());
        message.put_count(group.own_max_entries());
        gives(call, group.rank()) ? describe(call, input(), message) : message.put_count(0);
        if (options.place == Place::device && receives(call, group.rank()) && devices_.gpu() == nullptr) {
          throw Error(Errc::invalid_argument,
                      "Place::device needs a GPU, and there is none (" + describe_devices() + ")");
        }
      },
      concatenate,
      [&] {
        if (!whole_frame_.empty()) own = read_frame(whole_frame_, {group.settings().max_depth, {}, Origin::this_host});
      });
  read_offers(call, payloads);
  check_limits(call);
  try {
    std::vector<Dict> dicts = move_all(call, options, own);
    offers_.clear();
    return dicts;
  } catch (...) {
    if (call.was_rejected()) offers_.clear();  // otherwise a transfer may still be using their memory
    throw;
  }
}

std::vector<Dict> Gatherer::move_all(Call& call, const GatherOptions& options, std::optional<Dict>& own) {
  Group& group = call.group();
  std::uint64_t rendezvous_bytes = 0;
  std::uint64_t host_tensor_bytes = 0;
  for (const Offer& offer : offers_) {
    rendezvous_bytes += offer.frame_bytes - offer.frame.size();
    host_tensor_bytes += offer.detached_bytes - offer.device_bytes;
  }
  const auto any = [this](auto has) { return std::any_of(offers_.begin(), offers_.end(), has); };
  const bool any_on_device = any([](const Offer& offer) { return offer.device_tensors != 0; });
  const bool any_to_place = any([any_on_device](const Offer& offer) {
    return offer.place == Place::device || (offer.place == Place::host && any_on_device);
  });
  if (any_on_device || call.is_much(rendezvous_bytes)) keep_frames();
  if (any_on_device) make_room_on_device(call, options);
  if (rendezvous_bytes != 0) {
    call.find_room(rendezvous_bytes, [&] { make_room_for_frames(call); });
    move_blocks(call, [] {});
  }
  std::vector<Dict> dicts;
  const bool has_voted = call.find_room(rendezvous_bytes + host_tensor_bytes, [&] {
    if (!receives(call, group.rank())) return;
    dicts.reserve(offers_.size());
    for (int rank = 0; rank < group.size(); ++rank) {
      if (gives(call, rank)) dicts.push_back(rank == group.rank() && own ? std::move(*own) : read(call, rank));
    }
  });
  if (host_tensor_bytes != 0) move_detached(call);
  if (any_on_device) move_device_tensors(call);
  // UCX reads large messages from the sender's memory. Had it given up and reused that, they would be wrong, so none is
  // trusted until its sender confirms that it was still in the call.
  const bool is_unconfirmed = host_tensor_bytes != 0 || (rendezvous_bytes != 0 && !has_voted);
  if (is_unconfirmed && !group.is_mapped()) group.synchronise();
  if (!any_to_place) return dicts;
  offers_.clear();
  call.vote([&] { place(dicts, options); });
  return dicts;
}

void Gatherer::describe(const Call& call, const Dict& dict, ByteWriter& message) {
  const Group& group = call.group();
  const SharedSettings& settings = group.settings();
  // Only the root of a gather holds more than its own.
  const bool is_gather = call.identity().kind == CallKind::gather;
  writer_.plan(dict, {.max_depth = settings.max_depth,
                      .detach_bytes = detach_bytes(settings),
                      .max_entries = is_gather ? group.own_max_entries() : settings.max_entries,
                      .max_bytes = is_gather ? group.own_max_bytes() : settings.max_bytes,
                      .has_checksum = !stays_in_memory(group),
                      .repeats = true});
  host_tensors_.clear();
  device_tensors_.clear();
  for (const Tensor* tensor : writer_.detached()) {
    if (!tensor->device().is_host()) devices_.bind(tensor->device());
    (tensor->device().is_host() ? host_tensors_ : device_tensors_).push_back(tensor);
  }
  // An eager frame reaches every rank, which in a large world is too high a price for what only the root wants.
  const bool is_eager = writer_.size() <= group.eager_bytes() && (group.is_direct() || !is_gather);
  message.put_count(writer_.size());
  message.put_count(writer_.detached_bytes());
  message.put_count(writer_.entries());
  message.put_count(device_tensors_.size());
  message.put_count(packed_size(device_tensors_));
  message.put(is_eager);
  if (!is_eager) return;
  std::byte* const frame = message.extend(writer_.size());
  writer_.write(frame);
  if (writer_.detached().empty() && receives(call, group.rank())) whole_frame_ = {frame, writer_.size()};
}

void Gatherer::read_offers(Call& call, std::span<const ByteView> payloads) {
  offers_.clear();
  for (const ByteView payload : payloads) {
    for (ByteReader reader(payload); reader.left() != 0;) {
      Offer& offer = offers_.emplace_back();
      offer.place = reader.get_enum(Place::device);
      offer.max_bytes = reader.get_count();
      offer.max_entries = reader.get_count();
      offer.frame_bytes = reader.get_count();
      if (offer.frame_bytes == 0) continue;
      offer.detached_bytes = reader.get_count();
      offer.entries = reader.get_count();
      offer.device_tensors = reader.get_count();
      offer.device_bytes = reader.get_count();
      if (offer.device_bytes > offer.detached_bytes || std::max(offer.frame_bytes, offer.detached_bytes) > INT64_MAX)
        throw_corrupt("a rank announced impossible sizes");
      if (reader.get_enum(true)) offer.frame = reader.take(offer.frame_bytes);
    }
  }
  if (std::ssize(offers_) != call.group().size()) throw_corrupt("a message does not speak for all ranks");
}

/// Each rank needs room for what it gives, and for what all give if it receives.
void Gatherer::check_limits(Call& call) const {
  const auto check = [&](std::uint64_t Offer::*limit, const char* unit, auto amount) {
    std::uint64_t total = 0;
    std::uint64_t largest = 0;
    for (const Offer& offer : offers_) {
      total += std::min(amount(offer), UINT64_MAX - total);
      largest = std::max(largest, amount(offer));
    }
    for (int holder = 0; holder < std::ssize(offers_); ++holder) {
      const std::uint64_t room = offers_[holder].*limit;
      if (!receives(call, holder) && amount(offers_[holder]) > room) {
        call.reject(
            Errc::limit_exceeded,
            fmt::format("rank {2} gives {0} {1}, and its max_{1} is {3}", amount(offers_[holder]), unit, holder, room),
            {holder});
      }
      if (!receives(call, holder) || total <= room) continue;
      std::vector<int> ranks;
      for (int rank = 0; rank < std::ssize(offers_); ++rank) {
        if (amount(offers_[rank]) == largest || amount(offers_[rank]) > room) ranks.push_back(rank);
      }
      call.reject(Errc::limit_exceeded,
                  fmt::format("the ranks give {0} {1}, most of all {2}, and max_{1} is {3} on rank {4}", total, unit,
                              rank_list(ranks), room, holder),
                  ranks);
    }
  };
  check(&Offer::max_bytes, "bytes", [](const Offer& offer) { return offer.frame_bytes + offer.detached_bytes; });
  check(&Offer::max_entries, "entries", [](const Offer& offer) { return offer.entries; });
}

/// Lets the eager frames outlast a further round.
void Gatherer::keep_frames() {
  for (Offer& offer : offers_) {
    if (offer.frame.empty()) continue;
    offer.buffer = allocate_buffer(offer.frame_bytes);
    std::ranges::copy(offer.frame, offer.buffer.get());
    offer.frame = {offer.buffer.get(), offer.frame_bytes};
  }
}

/// Packs this rank's device tensors, with one kernel, and finds room for the others'. If a rank cannot, all fail.
void Gatherer::make_room_on_device(Call& call, const GatherOptions& options) {
  const int me = call.group().rank();
  devices_.link(call, options.stream);
  std::vector<Memory> rooms(offers_.size());
  call.vote([&] {
    std::optional<Queue> queue;
    if (devices_.gpu() != nullptr) queue.emplace(devices_.queue(options.stream, options.allocator));
    for (int rank = 0; rank < std::ssize(offers_); ++rank) {
      const Offer& offer = offers_[rank];
      if (offer.device_tensors == 0 || (rank != me && !receives(call, me))) continue;
      rooms[rank] = !queue               ? allocate_buffer(offer.device_bytes)
                    : receives(call, me) ? queue->result(offer.device_bytes)
                                         : queue->scratch(offer.device_bytes);
    }
    if (queue && offers_[me].device_bytes != 0) {
      pack_on_device(*queue, device_tensors_, queue->keep(rooms[me]));
      queue->finish();  // the link has streams of its own
    } else if (queue) {
      queue->share_results();
    }
  });
  for (std::size_t rank = 0; rank < offers_.size(); ++rank) offers_[rank].packed = std::move(rooms[rank]);
}

/// For those that go by rendezvous. This rank's own is written too.
void Gatherer::make_room_for_frames(const Call& call) {
  const int me = call.group().rank();
  for (int rank = 0; rank < std::ssize(offers_); ++rank) {
    Offer& offer = offers_[rank];
    if (offer.frame.size() == offer.frame_bytes || (rank != me && !receives(call, me))) continue;
    offer.buffer = allocate_buffer(offer.frame_bytes);
    offer.frame = {offer.buffer.get(), offer.frame_bytes};
    offer.blocks.push_back({{offer.buffer.get(), offer.frame_bytes}, offer.buffer});
    if (rank == me) writer_.write(offer.buffer.get());
  }
}

Dict Gatherer::read(const Call& call, int rank) {
  Offer& offer = offers_[rank];
  ReadOptions options{call.group().settings().max_depth, offer.buffer,
                      rank == call.group().rank() || stays_in_memory(call.group()) ? Origin::this_host : Origin::peer};
  if (offer.detached_bytes == 0 && offer.device_tensors == 0) return read_frame(offer.frame, options);

  Gpu* const gpu = offer.device_tensors != 0 ? devices_.gpu() : nullptr;
  std::uint64_t host_left = offer.detached_bytes - offer.device_bytes;
  std::uint64_t device_left = offer.device_bytes;
  options.make_detached = [&](DType dtype, const Shape& shape, Storage storage) {
    const std::size_t size = element_count(shape).value_or(0) * item_size(dtype);
    const bool on_device = storage == Storage::detached_device;
    std::uint64_t& left = on_device ? device_left : host_left;
    if (round_up(size, kAlignment) > left || (on_device ? !offer.packed : size == 0))
      throw_corrupt("a frame's tensors are not those announced");
    const std::size_t offset = offer.device_bytes - device_left;
    left -= round_up(size, kAlignment);
    if (on_device)
      return Tensor::view(offer.packed.get() + offset, dtype, shape, {}, gpu != nullptr ? gpu->device() : Device(),
                          offer.packed);
    const Buffer buffer = allocate_buffer(size);
    offer.blocks.push_back({{buffer.get(), size}, buffer});
    return Tensor::view(buffer.get(), dtype, shape, {}, {}, buffer);
  };
  return read_frame(offer.frame, options);
}

void Gatherer::move_detached(const Call& call) {
  const int me = call.group().rank();
  std::vector<Block>& mine = offers_[me].blocks;
  const std::vector<Block> copies = std::exchange(mine, {});
  if (gives(call, me)) {
    for (const Tensor* tensor : host_tensors_) mine.push_back({{data_of(*tensor), tensor->byte_size()}, {}});
  }
  move_blocks(call, [&] {
    for (std::size_t i = 0; i < copies.size(); ++i)
      copy_bytes(copies[i].bytes.data(), data_of(*host_tensors_[i]), copies[i].bytes.size(),
                 offers_[me].detached_bytes);
  });
}

/// Each rank's device tensors travel as one message.
void Gatherer::move_device_tensors(const Call& call) {
  const int me = call.group().rank();
  const Offer& mine = offers_[me];
  DeviceLink* link = devices_.link();
  if (link == nullptr) return;
  std::vector<DeviceMessage> outgoing;
  std::vector<DeviceMessage> incoming;
  std::size_t largest = 0;
  for (int peer = 0; peer < std::ssize(offers_); ++peer) {
    const Offer& theirs = offers_[peer];
    largest = std::max(largest, theirs.device_bytes);
    if (peer == me) continue;
    if (mine.device_bytes != 0 && receives(call, peer))
      outgoing.push_back({peer, {mine.packed.get(), mine.device_bytes}, mine.packed});
    if (theirs.device_bytes != 0 && receives(call, me))
      incoming.push_back({peer, {theirs.packed.get(), theirs.device_bytes}, theirs.packed});
  }
  link->transfer(outgoing, incoming, largest);
}

void Gatherer::place(std::span<Dict> dicts, const GatherOptions& options) {
  if (options.place == Place::as_sent) return;
  const bool to_device = options.place == Place::device;
  std::vector<Value*> misplaced;
  for (Dict& dict : dicts) find_tensors(dict, to_device, misplaced);
  if (misplaced.empty()) return;
  Queue queue = devices_.queue(options.stream, options.allocator);
  relocate(queue, misplaced, to_device ? queue.gpu().device() : Device());
}

void Gatherer::move_blocks(const Call& call, const std::function<void()>& meanwhile) {
  Group& group = call.group();
  const int me = group.rank();
  const auto send = [&](int origin, int peer) {
    for (const Block& block : offers_[origin].blocks) group.send(peer, std::array{ByteView(block.bytes)});
  };
  const auto receive = [&](int origin, int peer) {
    for (const Block& block : offers_[origin].blocks) group.receive(peer, block.bytes, block.owner);
  };
  if (is_broadcast(call.identity().kind) && !group.is_direct()) {
    const int root = call.identity().root;
    const Relay relay = relay_from(root, me, group.size());
    if (me != root) {
      receive(root, relay.parent);
      group.wait();
    }
    for (const int child : relay.children) send(root, child);
  } else {
    for (int step = 1; step < group.size(); ++step) {  // each rank starts with another peer
      const int peer = (me + step) % group.size();
      if (receives(call, peer)) send(me, peer);
    }
    for (int step = 1; step < group.size(); ++step) {
      const int peer = (me + group.size() - step) % group.size();
      receive(peer, peer);
    }
  }
  meanwhile();
  group.wait();
  for (Offer& offer : offers_) offer.blocks.clear();
}

}  // namespace dictcomm::detail
