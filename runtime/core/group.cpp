#include "runtime/core/group.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/core/neighbours.hpp"
#include "transports/router.hpp"

namespace dictcomm::detail {
namespace {

using namespace std::chrono_literals;
using Progress = Transport::Progress;

constexpr int kSpins = 200;
// An eager message in shared memory is written once and read where it lies, so it may be far larger.
constexpr std::size_t kShmEagerFactor = 16;
constexpr auto kYieldFor = 1ms;
// A wait sleeps for half of this at most. In a longer turn the process has not been running, and others wait for it.
constexpr std::chrono::nanoseconds kLongestTurn = 100ms;

World pair_of(const World& whole, int peer) {
  const std::vector<int> members{std::min(whole.rank, peer), std::max(whole.rank, peer)};
  World world = whole.of(members);
  world.members = members;
  return world;
}

}  // namespace

Group::Group(GroupParts parts)
    : parts_(std::move(parts)),
      whole_(*this),
      transport_(parts_.transport.get()),
      direct_(std::cmp_less_equal(size(), std::min<std::uint64_t>(settings().direct_ranks, kMaxDirectRanks)) &&
              !hosts_.are_nested()),
      eager_bytes_(settings().eager_bytes),
      spins_(world().is_crowded ? 1 : kSpins) {
  deadline_.restart(world().settings.connect_timeout);
  try {
    // Twice, as a peer that has all its messages may still owe an answer to a link that is being set up beside them.
    synchronise();
    synchronise();
    route();
  } catch (const Error& error) {
    if (detector() != nullptr && !is_survivable(error, rank())) detector()->leave(error);
    abandon(error);
    throw Error(error.code(), fmt::format("connect: {}", error.what()), error.ranks());
  }
  if (is_mapped_ && direct_)
    eager_bytes_ = std::min(eager_bytes_, SIZE_MAX / kShmEagerFactor) * kShmEagerFactor / (size() - 1);
  deadline_.finish();
  totals_ = {};
}

Group::Group(Group& whole, int peer)
    : parts_{.world = pair_of(whole.world(), peer), .clock = &whole.clock()},
      whole_(whole),
      transport_(whole.transport_),
      direct_(true),
      is_mapped_(whole.is_mapped_),
      eager_bytes_(whole.eager_bytes_),
      spins_(whole.spins_) {}

/// Moves each pair of ranks that can reach each other's memory to that. The others stay with messages.
void Group::route() {
  if (size() == 1) return;
  const std::vector<Neighbour> neighbours = meet_neighbours(*this);
  int near = 0;
  for (int peer = 0; peer < size(); ++peer) near += peer == rank() || transport_->is_shm(peer) ? 1 : 0;
  const bool reaches_all = near == size() || (std::ssize(neighbours) == size() &&
                                              std::ranges::count(neighbours, nullptr, &Neighbour::memory) == 0);
  const auto both = [](ByteView left, ByteView right, ByteWriter& out) {
    out.append(text_of(left) == "1" ? right : left);
  };
  is_mapped_ = std::ranges::all_of(combine(bytes_of(reaches_all ? "1" : "0"), both),
                                   [](ByteView answer) { return text_of(answer) == "1"; });
  release();
  if (!neighbours.empty()) add_router(parts_.transport, rank(), neighbours, !is_mapped_);
  transport_ = parts_.transport.get();
}

Stats Group::stats() const {
  Stats stats = totals_;
  for (int peer = 0; peer < size(); ++peer) stats.paths.push_back(peer == rank() ? "self" : transport_->path(peer));
  return stats;
}

void Group::post_eager(ByteView message) {
  release();
  messages_[rank()] = message;
  totals().messages_sent += size() - 1;
  totals().bytes_sent += (size() - 1) * message.size();
  if (is_pair()) {  // swap_eager() takes all the transport's ranks
    transport_->send_eager(world().outer(1 - rank()), message);
    fetch_eager(1 - rank(), messages_[1 - rank()]);
  } else if (transport_ != nullptr) {
    transport_->swap_eager(rank(), message, std::span(messages_).first(size()));
  }
}

std::span<const ByteView> Group::await_eager() {
  wait();
  for (int peer = 0; peer < size(); ++peer) totals().bytes_received += peer != rank() ? messages_[peer].size() : 0;
  return std::span(messages_).first(size());
}

std::span<const ByteView> Group::combine(ByteView message, const Merge& merge) {
  if (direct_) {
    post_eager(message);
    return await_eager();
  }
  subtrees_.start(rank(), message);
  if (!route_.local.children.empty()) {
    release();
    take_bundles(route_.local.children, true);
  }
  ByteView bundle = subtrees_.bundle(merge);
  for (const Level& level : route_.levels) {
    release();
    if (level.paired) send_eager(level.source, bundle);
    take_bundles({&level.source, 1}, level.on_left);
    pass_on(level.forward_to, bundles_[0]);
    bundle = subtrees_.bundle(merge);
  }
  if (const int parent = route_.local.parent; parent >= 0) {
    release();
    send_eager(parent, bundle);
    subtrees_.clear();
    take_bundles({&parent, 1}, false);
    bundle = bundles_[0];
  }
  if (route_.local.parent < 0) release();
  pass_on(route_.local.children, bundle);
  messages_[0] = subtrees_.whole();
  return std::span(messages_).first(1);
}

/// Ends a round in which each of the peers sends one.
void Group::take_bundles(std::span<const int> peers, bool are_on_right) {
  bundles_.resize(peers.size());
  for (std::size_t i = 0; i < peers.size(); ++i) fetch_eager(peers[i], bundles_[i]);
  wait();
  for (const ByteView bundle : bundles_) {
    totals().bytes_received += bundle.size();
    // The peer is in a send or a recv. The two wait for each other, and it will send nothing that this call could use.
    if (!subtrees_.add(bundle, are_on_right)) await_failure();
  }
}

void Group::pass_on(std::span<const int> peers, ByteView bundle) {
  for (const int peer : peers) send_eager(peer, bundle);
  if (!peers.empty()) wait();
}

std::vector<ByteView> Group::share(ByteView bytes) {
  shared_.clear();
  shared_.put_block(bytes);
  std::vector<ByteView> all;
  for (const ByteView message : combine(shared_.view(), concatenate)) {
    for (ByteReader reader(message); reader.left() != 0;) all.push_back(reader.get_block());
  }
  if (std::ssize(all) != size()) throw_corrupt("a message does not speak for all ranks");
  return all;
}

void Group::synchronise() {
  combine(bytes_of("."), [](ByteView left, ByteView /*right*/, ByteWriter& out) { out.append(left); });
}

void Group::send_eager(int peer, ByteView message) {
  ++totals().messages_sent;
  totals().bytes_sent += message.size();
  transport_->send_eager(world().outer(peer), message);
}

void Group::send(int peer, std::span<const ByteView> parts) {
  ++totals().messages_sent;
  for (const ByteView part : parts) totals().bytes_sent += part.size();
  transport_->send(world().outer(peer), parts);
}

void Group::receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> owner) {
  totals().bytes_received += into.size();
  reads_peer_memory_ |= !is_mapped_ && !transport_->is_shm(world().outer(peer));
  transport_->receive(world().outer(peer), into, std::move(owner));
}

void Group::fetch(int peer, std::size_t size, ByteView& view) {
  totals().bytes_received += size;
  reads_peer_memory_ |= !is_mapped_ && !transport_->is_shm(world().outer(peer));
  transport_->fetch(world().outer(peer), size, view);
}

void Group::wait() {
  if (transport_ == nullptr) return;
  ++totals().rounds;
  int spins = 0;
  while (spins < spins_ && transport_->progress() != Progress::done) ++spins;
  if (spins == spins_) wait_slowly();
  // Such a read succeeds even after the peer's call has thrown, and gives whatever lies there by then.
  if (std::exchange(reads_peer_memory_, false) && detector() != nullptr && detector()->has_withdrawal())
    throw detector()->failure();
}

void Group::wait_slowly() {
  Transport& transport = *transport_;
  detector()->set_waiting(true);
  Time last_move = clock().now();
  bool was_idle = true;
  auto count_turn = [&, last_turn = last_move](Time now) mutable {
    if (was_idle) totals().waited += std::min(now - last_turn, kLongestTurn);
    last_turn = now;
  };
  for (Progress progress = transport.progress(); progress != Progress::done; progress = transport.progress()) {
    const Time now = clock().now();
    count_turn(now);
    if (progress == Progress::moving || (other_transport_ != nullptr && other_transport_->serve())) {
      last_move = now;
      deadline().check_peers(now, {});
    } else if (now - last_move < kYieldFor) {
      clock().yield();  // the peer may be waiting for this very core
    } else {
      const std::chrono::milliseconds limit = deadline().check_peers(now, now - last_move);
      transport.sleep(other_transport_ != nullptr ? std::min(limit, 1ms) : limit);
    }
    was_idle = progress == Progress::idle;
  }
  count_turn(clock().now());
  detector()->set_waiting(false);
}

void Group::await_failure() {
  if (detector() == nullptr) throw_corrupt("a message belongs to no call");
  detector()->set_waiting(true);
  for (const Time since = clock().now();;) {
    transport_->serve();
    transport_->sleep(deadline().check_peers(clock().now(), clock().now() - since));
  }
}

void Group::wait_until(const Condition& done) {
  poll_until(done, [this](Time now) { deadline().check_device(now); });
}

void Group::abandon(const Error& why) noexcept {
  if (parts_.detector) parts_.detector->retire(why);
  if (parts_.transport) parts_.transport->abandon();
}

}  // namespace dictcomm::detail
