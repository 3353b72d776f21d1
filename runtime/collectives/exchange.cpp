#include "runtime/collectives/exchange.hpp"

#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>

#include "base/copy.hpp"
#include "runtime/device/tensor_moves.hpp"
#include "serialization/packed.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

bool stays_in_memory(const Group& group) { return group.is_mapped() || group.size() == 1; }

/// A message costs about what copying this many bytes twice does.
std::size_t detach_bytes(const SharedSettings& settings) { return settings.chunk_bytes / 16; }

std::uint64_t frame_depth(const Group& group, Content content) {
  return content == Content::packed ? packed::kCarrierDepth : group.settings().max_depth;
}

void announce(IncomingPart& part, ByteView header) {
  ByteReader reader(header);
  part.announce(PartSizes::read(reader), reader);
}

/// Calls `visit(peer)` for the other ranks. Each rank starts with another, and the two directions mirror each other.
template <class Visit>
void for_each_peer(const Group& group, int direction, Visit visit) {
  for (int step = 1; step < group.size(); ++step)
    visit((group.rank() + group.size() + direction * step) % group.size());
}

void hand_over(const std::function<void(int, Dict)>& take, int sender, Dict dict) {
  const auto fault = [sender](std::string_view why) {
    return Error(Errc::invalid_argument, fmt::format("taking the part of rank {} threw: {}", sender, why));
  };
  try {
    take(sender, std::move(dict));
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    throw fault(error.what());
  } catch (const abi::__forced_unwind&) {
    throw;
  } catch (...) {
    throw fault("something that is no std::exception");
  }
}

}  // namespace

template <class Body>
auto Exchange::guarded(Call& call, Body body) {
  try {
    return body();
  } catch (...) {
    if (call.was_rejected()) clear_parts();  // otherwise a transfer may still be using their memory
    throw;
  }
}

void Exchange::clear_parts() {
  incoming_.clear();
  for (OutgoingPart& part : outgoing_) {
    if (outgoing_.size() > 1 && part.sizes.rendezvous_bytes != 0) part = {};  // one writer keeps much memory at most
    part.frame = part.packed = nullptr;
  }
}

std::vector<Dict> Exchange::run(Call& call, const Input& input, const GatherOptions& options, Content content) {
  return guarded(call, [&] {
    Job job{call, call.group(), Pattern(call), options, content};
    open(job, input);
    std::vector<Dict> dicts = move(job);
    clear_parts();
    finish(job, dicts);
    return dicts;
  });
}

void Exchange::run_in_turns(Call& call, const Dict& dict, const std::function<void(int, Dict)>& take,
                            const GatherOptions& options, Content content) {
  guarded(call, [&] {
    const Pattern pattern(call);
    Job job{call, call.group(), pattern, options, content};
    open(job, [&dict] { return std::span(&dict, 1); });
    for (IncomingPart& part : incoming_) part.keep_frame();
    for (int first = 0, last = 0; first < job.group.size(); first = last) {
      // Small parts share a turn.
      std::uint64_t bytes = offers_[last++].total.bytes();
      while (last < job.group.size() && !call.is_much(bytes + offers_[last].total.bytes()))
        bytes += offers_[last++].total.bytes();
      job.pattern = pattern.among(first, last);
      std::vector<Dict> dicts = move(job);
      std::fill(incoming_.begin() + first, incoming_.begin() + last, IncomingPart());
      if (job.pattern.gives(job.group.rank())) outgoing_[0].frame = outgoing_[0].packed = nullptr;
      finish(job, dicts);
      call.vote([&] {
        for (int i = 0; i < std::ssize(dicts); ++i) hand_over(take, first + i, std::move(dicts[i]));
      });
      // Parts of other sizes cannot use this one's buffers, which would pile up. Each is up to an eighth too large.
      if (!dicts.empty() && call.is_much(bytes)) clear_host_pool(bytes + bytes / 8);
      call.renew_timeout();
    }
    clear_parts();
  });
}

void Exchange::open(Job& job, const Input& input) {
  ByteView whole_frame;
  const auto payloads =
      job.call.open([&](ByteWriter& message) { whole_frame = describe(job, input, message); }, concatenate,
                    [&] {
                      if (!whole_frame.empty())
                        job.own = read_frame(whole_frame, {frame_depth(job.group, job.content), {}, Origin::this_host});
                    });
  read_offers(job, payloads);
  check_offers(job);
}

/// Gives this rank's frame, if that is in the message, holds all its data and is wanted here too.
ByteView Exchange::describe(const Job& job, const Input& input, ByteWriter& message) {
  const Group& group = job.group;
  const int me = group.rank();
  if (const int root = job.call.identity().root; (root < 0 || root >= group.size()) && !job.call.has_joined())
    throw Error(Errc::invalid_argument, fmt::format("the root {} is not a rank from 0 to {}", root, group.size() - 1));
  if (job.options.place == Place::device && job.pattern.receives(me) && devices_.gpu() == nullptr)
    throw Error(Errc::invalid_argument, "Place::device needs a GPU, and there is none (" + describe_devices() + ")");
  const std::span<const Dict> parts = job.pattern.gives(me) ? input() : std::span<const Dict>();
  if (job.pattern.gives(me) && std::ssize(parts) != job.pattern.parts()) {
    throw Error(Errc::invalid_argument,
                fmt::format("the number of parts is {}; it must be {}, one for each rank", parts.size(), group.size()));
  }
  if (!parts.empty()) outgoing_.resize(parts.size());
  PartSizes total;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    plan(job, parts[i], outgoing_[i]);
    total.add(outgoing_[i].sizes);
  }
  message.put(job.content);
  message.put(static_cast<std::uint8_t>(job.options.place));
  message.put_count(group.own_max_bytes());
  message.put_count(group.own_max_entries());
  total.write(message);
  if (parts.empty()) return {};
  if (job.pattern.is_common()) {
    const ByteView frame = outgoing_[0].write_eager_frame(message);
    return outgoing_[0].writer.detached().empty() && job.pattern.receives(me) ? frame : ByteView();
  }
  for (OutgoingPart& part : outgoing_) {
    part.header.clear();
    part.sizes.write(part.header);
    part.write_eager_frame(part.header);
  }
  if (group.size() == 2 && job.pattern.receives(1 - me)) message.put_block(part_for(job, 1 - me).header.view());
  return {};
}

void Exchange::plan(const Job& job, const Dict& dict, OutgoingPart& part) {
  const Group& group = job.group;
  const SharedSettings& settings = group.settings();
  WriteOptions options{.max_depth = frame_depth(group, job.content),
                       .detach_bytes = detach_bytes(settings),
                       .has_checksum = !stays_in_memory(group),
                       .repeats = true};
  // A part for all must fit the rank with the least room.
  const std::uint64_t max_entries = job.pattern.is_common() ? settings.max_entries : group.own_max_entries();
  if (job.content == Content::values) {
    options.max_entries = max_entries;
    options.max_bytes = job.pattern.is_common() ? settings.max_bytes : group.own_max_bytes();
  }
  part.plan(dict, options, group.eager_bytes(), devices_);
  if (job.content != Content::packed) return;
  const packed::Header header = packed::header_of(dict);
  if (header.depth > settings.max_depth) throw_too_deep(settings.max_depth);
  if (header.entries > max_entries) throw_too_many(max_entries);
  part.sizes.entries = header.entries;
}

void Exchange::read_offers(const Job& job, std::span<const ByteView> payloads) {
  const int me = job.group.rank();
  const int size = job.group.size();
  offers_.clear();
  incoming_.clear();
  incoming_.resize(size);
  for (const ByteView payload : payloads) {
    for (ByteReader reader(payload); reader.left() != 0;) {
      const auto sender = static_cast<int>(offers_.size());
      if (sender == size) throw_corrupt("a message speaks for too many ranks");
      const Offer& offer = offers_.emplace_back(Offer{reader.get_enum(Content::chunk), reader.get_enum(Place::device),
                                                      reader.get_count(), reader.get_count(), PartSizes::read(reader)});
      if (!job.pattern.gives(sender)) continue;
      if (job.pattern.is_common()) {
        incoming_[sender].announce(offer.total, reader);
      } else if (size == 2 && job.pattern.receives(1 - sender)) {
        const ByteView header = reader.get_block();
        if (sender != me) announce(incoming_[sender], header);
      }
    }
  }
  if (std::ssize(offers_) != size) throw_corrupt("a message does not speak for all ranks");
  if (!job.pattern.is_common() && job.pattern.sends(me, me)) announce(incoming_[me], part_for(job, me).header.view());
}

std::vector<Dict> Exchange::move(Job& job) {
  Call& call = job.call;
  Group& group = job.group;
  PartSizes total;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (job.pattern.gives(rank)) total.add(offers_[rank].total);
  }
  if (!job.is_opening_enough()) deliver_headers(job);
  check_room(job, total);
  if (total.device_tensors != 0 || call.is_much(total.rendezvous_bytes)) {
    for (IncomingPart& part : incoming_) part.keep_frame();
  }
  if (total.device_tensors != 0) make_room_on_device(job);
  if (total.rendezvous_bytes != 0) {
    call.find_room(total.rendezvous_bytes, [&] { make_room_for_frames(job); });
    move_blocks(job, true);
  }
  std::vector<Dict> dicts;
  const bool has_voted = call.find_room(total.rendezvous_bytes + total.host_bytes, [&] {
    if (!job.pattern.receives(group.rank())) return;
    dicts.reserve(group.size());
    for (int rank = 0; rank < group.size(); ++rank) {
      if (job.pattern.gives(rank)) dicts.push_back(read(job, rank));
    }
  });
  if (total.host_bytes != 0) move_blocks(job, false);
  if (total.device_tensors != 0) move_device_tensors(job);
  // UCX reads large messages from the sender's memory. Had it given up and reused that, they would be wrong, so none is
  // trusted until its sender confirms that it was still in the call. And a link that is new may still owe an answer.
  const bool has_new_links = !job.is_opening_enough() && !group.is_direct();
  const bool is_unconfirmed = total.host_bytes != 0 || ((total.rendezvous_bytes != 0 || has_new_links) && !has_voted);
  if (is_unconfirmed && !group.is_mapped()) group.synchronise();
  return dicts;
}

void Exchange::deliver_headers(const Job& job) {
  Group& group = job.group;
  const int me = group.rank();
  std::vector<ByteView> headers(group.size());
  group.release();
  for_each_peer(group, 1, [&](int peer) {
    if (job.pattern.sends(me, peer)) group.send_eager(peer, part_for(job, peer).header.view());
  });
  for_each_peer(group, -1, [&](int peer) {
    if (job.pattern.sends(peer, me)) group.fetch_eager(peer, headers[peer]);
  });
  group.wait();
  for_each_peer(group, 1, [&](int peer) {
    if (!job.pattern.sends(peer, me)) return;
    group.totals().bytes_received += headers[peer].size();
    announce(incoming_[peer], headers[peer]);
  });
}

/// For those that go by rendezvous. This rank's own are written too.
void Exchange::make_room_for_frames(const Job& job) {
  const int me = job.group.rank();
  for (OutgoingPart& part : outgoing_) {
    if (!job.pattern.gives(me) || part.sizes.rendezvous_bytes == 0) continue;
    part.frame = allocate_buffer(part.sizes.frame_bytes);
    part.writer.write(part.frame.get());
  }
  for (int rank = 0; rank < job.group.size(); ++rank) {
    IncomingPart& part = incoming_[rank];
    if (!job.pattern.sends(rank, me) || part.sizes.rendezvous_bytes == 0) continue;
    part.buffer = rank == me ? part_for(job, me).frame : allocate_buffer(part.sizes.frame_bytes);
    part.frame = {part.buffer.get(), part.sizes.frame_bytes};
    if (rank != me) part.blocks.push_back({{part.buffer.get(), part.sizes.frame_bytes}, part.buffer});
  }
}

Dict Exchange::read(Job& job, int sender) {
  const bool is_own = sender == job.group.rank();
  if (is_own && job.own) return std::move(*job.own);
  return incoming_[sender].read({.max_depth = frame_depth(job.group, offers_[sender].content),
                                 .origin = is_own || stays_in_memory(job.group) ? Origin::this_host : Origin::peer},
                                devices_);
}

/// Moves the frames, or the detached host tensors.
void Exchange::move_blocks(const Job& job, bool are_frames) {
  Group& group = job.group;
  const int me = group.rank();
  for (std::size_t i = 0; job.pattern.gives(me) && i < outgoing_.size(); ++i) outgoing_[i].list_blocks(are_frames);
  const auto copy_own = [&] {
    if (!are_frames) copy_own_tensors(job, incoming_[me].blocks);
  };
  if (job.pattern.is_common()) {
    const auto blocks = [&](int origin) -> std::span<const Block> {
      if (!job.pattern.gives(origin)) return {};
      return origin == me ? outgoing_[0].blocks : incoming_[origin].blocks;
    };
    spread_.run(group, std::ref(blocks), std::ref(copy_own));
  } else {
    for_each_peer(group, 1, [&](int peer) {
      if (!job.pattern.sends(me, peer)) return;
      for (const Block& block : part_for(job, peer).blocks) group.send(peer, std::array{ByteView(block.bytes)});
    });
    for_each_peer(group, -1, [&](int peer) {
      for (const Block& block : incoming_[peer].blocks) group.receive(peer, block.bytes, block.owner);
    });
    copy_own();
    group.wait();
  }
  for (IncomingPart& part : incoming_) part.blocks.clear();
}

void Exchange::copy_own_tensors(const Job& job, std::span<const Block> copies) {
  std::uint64_t result_bytes = 0;
  for (const IncomingPart& part : incoming_) result_bytes += part.sizes.host_bytes;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const OutgoingPart& part = part_for(job, job.group.rank());
    copy_bytes(copies[i].bytes.data(), data_of(*part.host_tensors[i]), copies[i].bytes.size(), result_bytes);
  }
}

/// Gives the dicts the form and the place that this rank wants. If that could fail on any rank, all vote.
void Exchange::finish(const Job& job, std::span<Dict> dicts) {
  const Pattern& pattern = job.pattern;
  bool any_packed = false;
  bool any_on_device = false;
  for (int rank = 0; rank < job.group.size(); ++rank) {
    any_packed |= pattern.gives(rank) && offers_[rank].content == Content::packed;
    any_on_device |= pattern.gives(rank) && offers_[rank].total.device_tensors != 0;
  }
  bool has_work = false;
  for (int rank = 0; rank < job.group.size(); ++rank) {
    const Offer& offer = offers_[rank];
    has_work |=
        pattern.receives(rank) && ((any_packed && offer.content == Content::values) || offer.place == Place::device ||
                                   (offer.place == Place::host && any_on_device));
  }
  if (!has_work) return;
  job.call.vote([&] {
    const Group& group = job.group;
    const Place wanted = job.options.place;
    std::vector<Value*> misplaced;
    auto dict = dicts.begin();
    for (int sender = 0; dict != dicts.end(); ++sender) {
      if (!pattern.gives(sender)) continue;
      const bool is_packed = offers_[sender].content == Content::packed;
      if (is_packed && job.content == Content::values)
        *dict = packed::expand(*dict, {group.settings().max_depth, group.own_max_entries(), group.own_max_bytes()});
      const std::size_t first = misplaced.size();
      if (wanted != Place::as_sent) find_tensors(*dict, wanted == Place::device, misplaced);
      if (is_packed && job.content == Content::packed && misplaced.size() > first &&
          misplaced[first] == &packed::stream_of(*dict))
        misplaced.erase(misplaced.begin() + static_cast<std::ptrdiff_t>(first));
      ++dict;
    }
    place(job, misplaced);
  });
}

}  // namespace dictcomm::detail
