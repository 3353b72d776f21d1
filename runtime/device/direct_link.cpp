#include "runtime/device/direct_link.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <mutex>
#include <shared_mutex>

#include "base/quarantine.hpp"
#include "transports/ucx/ucx_transport.hpp"

namespace dictcomm::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kFirstWindow = 20ms;
constexpr auto kLongestWindow = 500ms;
constexpr std::size_t kSlowestBytesPerMs = 50'000;

enum class State : std::uint8_t { done, waiting, gave_up };

/// When UCX closes an endpoint it unmaps all that this process has mapped of the peer's, for any communicator. So
/// transfers share this, and closing holds it alone.
std::shared_mutex& mappings_mutex() {
  static auto* const mutex = new std::shared_mutex;
  return *mutex;
}

constexpr std::size_t kLaneAlignment = 256;

std::size_t lane_bytes(const Group& group) {
  return std::max(arena_bytes(group.settings()) / 2 / (group.size() - 1) / kLaneAlignment, std::size_t{1}) *
         kLaneAlignment;
}

}  // namespace

DirectLink::DirectLink(Group& group, Gpu* gpu)
    : group_(group), gpu_(gpu), lane_bytes_(lane_bytes(group)), disposal_(gpu != nullptr ? &gpu->api() : nullptr) {
  ByteWriter mine;
  mine.put(gpu != nullptr ? start() : Verdict::no_device);
  mine.put_text(std::exchange(trouble_, {}));
  if (transport_ != nullptr) mine.append(transport_->address());
  std::vector<Bytes> addresses;
  for (const ByteView theirs : group.share(mine.view())) {
    ByteReader reader(theirs);
    readiness_.push_back(reader.get_enum(Verdict::cannot_start));
    if (const std::string_view why = reader.get_text(); trouble_.empty() && !why.empty())
      trouble_ = fmt::format("on rank {}, {}", group.world().outer(static_cast<int>(addresses.size())), why);
    const ByteView address = reader.rest();
    addresses.emplace_back(address.begin(), address.end());
  }
  if (transport_ != nullptr) transport_->set_peers(group.rank(), std::move(addresses));
}

Verdict DirectLink::start() {
  const DeviceScope scope(gpu_->api());
  stream_.emplace(gpu_->api());
  const std::size_t size = std::max(arena_bytes(group_.settings()), 2 * lane_bytes_ * (group_.size() - 1));
  std::unique_ptr<Transport> transport;
  try {
    transport = make_cuda_transport(group_.world().ucx_options(), [&] {
      arena_ = gpu_->arena(size);
      if (arena_) return std::span(arena_.get(), size);
      throw Error(Errc::bootstrap, fmt::format("the GPU has no room for a buffer of {} bytes", size));
    });
  } catch (const Error& error) {
    if (error.code() != Errc::bootstrap) throw;
    trouble_ = error.what();
    return Verdict::cannot_start;
  }
  if (!transport) return Verdict::no_cuda_in_ucx;
  transport_ = disposal_.add(std::shared_ptr<Transport>(transport.release(), [in_flight = in_flight_](Transport* done) {
    const std::lock_guard alone(mappings_mutex());
    if (*in_flight) done->abandon();
    delete done;
  }));
  return Verdict::direct;
}

DirectLink::~DirectLink() {
  group_.serve_too(nullptr);
  if (*in_flight_) keep_forever(arena_);  // a peer may yet write to it; otherwise even an open worker has done with it
}

DirectLink::Outcome DirectLink::transfer(DeviceMessages sends, DeviceMessages receives, std::size_t largest,
                                         bool is_probe) {
  std::shared_lock mapped(mappings_mutex(), std::defer_lock);
  std::optional<DeviceScope> scope;
  std::optional<Queue> queue;
  if (!sends.empty() || !receives.empty()) {
    group_.wait_until([&mapped] { return mapped.try_lock(); });
    scope.emplace(gpu_->api());
    queue.emplace(*gpu_, stream_->get(), group_.waiter());
    group_.serve_too(transport_);
  }
  const auto keep_owners = [&] {
    for (const DeviceMessages messages : {sends, receives}) {
      for (const DeviceMessage& message : messages) queue->keep(message.owner);
    }
  };
  std::vector<std::uint64_t> checksums(2 * static_cast<std::size_t>(group_.size()));
  Outcome outcome;
  for (std::size_t offset = 0; offset < largest && outcome.stuck.empty(); offset += lane_bytes_) {
    std::vector<Chunk> out = cut(sends, offset, 0);
    std::vector<Chunk> in = cut(receives, offset, group_.size() - 1);
    keep_owners();
    const auto is_repeat = [&out](const Chunk& chunk) {
      return &chunk != out.data() && chunk.lane.data() == out[0].lane.data();
    };
    for (Chunk& chunk : out) {
      if (!is_repeat(chunk)) queue->summed_move(chunk.bytes, chunk.lane.data(), offset / sizeof(Words), chunk.checksum);
    }
    for (std::size_t i = 0; is_probe && i < in.size(); ++i)
      queue->move(in[i].bytes.data(), in[i].lane.data(), in[i].bytes.size());
    if (queue) queue->finish();  // UCX waits for no stream
    for (const Chunk& chunk : out) checksums[chunk.peer] += (is_repeat(chunk) ? out[0] : chunk).checksum;
    outcome = carry(out, in);
    keep_owners();
    for (const Chunk& chunk : in)
      queue->summed_move(chunk.lane, chunk.bytes.data(), offset / sizeof(Words), checksums[group_.size() + chunk.peer]);
    if (is_probe && queue) queue->flush();  // before the lanes are filled again
  }
  group_.serve_too(nullptr);
  if (queue) queue->finish();
  if (outcome.stuck.empty()) outcome.damaged = compare(checksums);
  return outcome;
}

/// Messages with the same bytes as the first share its lane.
std::vector<DirectLink::Chunk> DirectLink::cut(DeviceMessages messages, std::size_t offset,
                                               std::size_t first_lane) const {
  std::vector<Chunk> chunks;
  for (const DeviceMessage& message : messages) {
    if (offset >= message.bytes.size()) continue;
    const std::span bytes = message.bytes.subspan(offset, std::min(lane_bytes_, message.bytes.size() - offset));
    const std::size_t lane = !chunks.empty() && bytes.data() == chunks[0].bytes.data() ? 0 : chunks.size();
    chunks.push_back({message.peer, bytes, {arena_.get() + (first_lane + lane) * lane_bytes_, bytes.size()}});
  }
  return chunks;
}

/// From lane to lane. Returns once all ranks' chunks have arrived, or one rank has given up.
DirectLink::Outcome DirectLink::carry(std::span<const Chunk> sends, std::span<const Chunk> receives) {
  const bool takes_part = !sends.empty() || !receives.empty();
  *in_flight_ = takes_part;
  std::size_t bytes = 0;
  for (const Chunk& chunk : receives) {
    transport_->receive(chunk.peer, chunk.lane, nullptr);
    bytes += chunk.lane.size();
    group_.totals().bytes_received += chunk.lane.size();
  }
  for (const Chunk& chunk : sends) {
    transport_->send(chunk.peer, std::array{ByteView(chunk.lane)});
    bytes += chunk.lane.size();
    group_.totals().bytes_sent += chunk.lane.size();
    ++group_.totals().messages_sent;
  }

  // Patience is spent only between exchanges over the host path. A peer that is stopped or dead holds those up
  // instead, and is reported as what it is, and not as a broken link.
  auto patience = group_.world().settings.device_timeout + std::chrono::milliseconds(bytes / kSlowestBytesPerMs);
  bool done = !takes_part;
  for (auto window = kFirstWindow;; window = std::min(2 * window, kLongestWindow)) {
    done = done || progress_for(window);
    patience -= window;
    const State mine = done ? State::done : patience > 0ms ? State::waiting : State::gave_up;
    Outcome outcome;
    bool all_done = true;
    int rank = 0;
    for (const ByteView theirs : group_.share(std::as_bytes(std::span(&mine, 1)))) {
      const State state = ByteReader(theirs).get_enum(State::gave_up);
      all_done &= state == State::done;
      if (state == State::gave_up) outcome.stuck.push_back(rank);
      ++rank;
    }
    if (all_done) *in_flight_ = false;
    if (!done) outcome.awaited = transport_->awaited();
    if (all_done || !outcome.stuck.empty()) return outcome;
    group_.deadline().check_peers(std::chrono::steady_clock::now(), {});  // no wait above may have been slow
  }
}

bool DirectLink::progress_for(std::chrono::milliseconds window) {
  const auto start = std::chrono::steady_clock::now();
  for (auto progress = transport_->progress(); progress != Transport::Progress::done;
       progress = transport_->progress()) {
    if (std::chrono::steady_clock::now() - start >= window) return false;
    if (progress == Transport::Progress::moving) continue;
    window == kFirstWindow ? static_cast<void>(sched_yield()) : transport_->sleep(1ms);
  }
  return true;
}

/// This is the acknowledgement too: until now, every sender has kept its source.
/// `mine` are the checksums of what went to each rank, and then of what came from each.
std::vector<std::pair<int, int>> DirectLink::compare(std::span<const std::uint64_t> mine) {
  const auto size = static_cast<std::size_t>(group_.size());
  const std::vector<ByteView> all = group_.share(std::as_bytes(mine));
  const auto sum = [&all](std::size_t rank, std::size_t position) {
    ByteReader reader(all[rank]);
    reader.take(position * sizeof(std::uint64_t));
    return reader.get<std::uint64_t>();
  };
  std::vector<std::pair<int, int>> damaged;
  for (std::size_t from = 0; from < size; ++from) {
    for (std::size_t to = 0; to < size; ++to) {
      if (sum(from, to) != sum(to, size + from)) damaged.emplace_back(from, to);
    }
  }
  return damaged;
}

}  // namespace dictcomm::detail
