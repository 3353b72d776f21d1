#pragma once
#include <array>
#include <chrono>
#include <functional>
#include <span>
#include <vector>

#include <dictcomm/results.hpp>

#include "base/waiting.hpp"
#include "runtime/core/deadline.hpp"
#include "runtime/core/schedule.hpp"
#include "runtime/core/subtrees.hpp"

namespace dictcomm::detail {

inline constexpr int kMaxDirectRanks = 8;

/// All that a collective sees of the other ranks: messages in counted rounds that end by a deadline. Its transport,
/// clock and failure detector are passed in.
class Group {
 public:
  /// Returns once this rank's links to its partners work.
  explicit Group(GroupParts parts);
  /// This rank and one other of `whole`, for a send and its recv. It has the links, deadline and totals of `whole`,
  /// which must outlive it. It involves no other rank.
  Group(Group& whole, int peer);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  const GroupParts& parts() const { return parts_; }
  const World& world() const { return parts_.world; }
  /// These two are null in a world of one.
  Transport* transport() const { return transport_; }
  FailureDetector* detector() const { return whole_.parts_.detector.get(); }
  TimeSource& clock() const { return *parts_.clock; }

  int rank() const { return world().rank; }
  int size() const { return world().size; }
  const Hosts& hosts() const { return hosts_; }
  bool is_pair() const { return &whole_ != this; }
  const SharedSettings& settings() const { return world().settings.shared; }
  /// Whether combine() takes one round, in which every rank hears from every other.
  bool is_direct() const { return direct_; }
  /// The most ranks that exchange chunks in one step of a large call: 16, or 64 if all share a host. More take several.
  int radix() const {
    const auto direct = static_cast<int>(settings().direct_ranks);
    return direct * std::max(2, hosts_.count() == 1 ? direct : 0);
  }
  /// The most bytes of host data that are better sent to all with an eager message than in rounds of their own.
  std::size_t eager_bytes() const { return eager_bytes_; }
  /// The largest message that fetch() is at its best with, on all ranks.
  std::size_t best_fetch_bytes() const { return is_mapped_ ? transport_->best_fetch_bytes() : SIZE_MAX; }
  /// This rank's own limits, where settings() has the smallest of all ranks'.
  std::uint64_t own_max_bytes() const { return world().settings.own_max_bytes; }
  std::uint64_t own_max_entries() const { return world().settings.own_max_entries; }
  void warn(std::string_view text) const { world().warn(text); }
  /// Whether all messages of all ranks are copies in shared memory. Otherwise UCX may read a large one from where its
  /// sender keeps it.
  bool is_mapped() const { return is_mapped_; }
  Stats& totals() { return whole_.totals_; }
  Stats stats() const;

  Deadline& deadline() { return whole_.deadline_; }
  /// Gives the waits from here on this much time, outside any call.
  void start(std::chrono::milliseconds timeout) { deadline().restart(timeout); }

  /// The opening of every call. Gives each rank's message in rank order if is_direct(), and otherwise one message,
  /// merged along the tree over ranks. They last until the next round is posted; `message` must not be one of them.
  std::span<const ByteView> combine(ByteView message, const Merge& merge);
  /// The two halves of a direct combine(), for a caller that has work to do between them.
  void post_eager(ByteView message);
  std::span<const ByteView> await_eager();
  /// Every rank's bytes, which may be none, in rank order. They last as those of combine() do.
  std::vector<ByteView> share(ByteView bytes);
  /// Returns once all ranks have come this far.
  void synchronise();

  // One round is any number of these, then wait(). Transport has their meanings.
  void send(int peer, std::span<const ByteView> parts);
  void receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> owner);
  void fetch(int peer, std::size_t size, ByteView& view);
  void send_eager(int peer, ByteView message);
  /// The caller counts these bytes as received.
  void fetch_eager(int peer, ByteView& view) { transport_->fetch_eager(world().outer(peer), view); }
  /// Spins briefly, then sleeps. Throws `timeout` or a peer's failure, after which only abandon() may be called.
  void wait();
  /// Waits for this rank's own device, within the same deadline.
  void wait_until(const Condition& done);
  /// For a call that can never end: waits until the deadline knows why, and throws that.
  [[noreturn]] void await_failure();
  Waiter waiter() {
    return [this](const Condition& done) { wait_until(done); };
  }
  /// From here on, waits keep another transport going too, as a peer may still need it. Null for none.
  void serve_too(Transport* other) { other_transport_ = other; }
  /// Ends the life of the views of earlier rounds.
  void release() {
    if (transport_ != nullptr) transport_->release();
  }
  /// Tells the other ranks why this one makes no more calls here, and drops the transport. It stays a member.
  void abandon(const Error& why) noexcept;
  /// Once the Group of the survivors has it.
  void release_detector() { parts_.detector.reset(); }

 private:
  void route();
  void take_bundles(std::span<const int> peers, bool are_on_right);
  void pass_on(std::span<const int> peers, ByteView bundle);
  void wait_slowly();

  GroupParts parts_;  // a pair's has no transport or detector
  Group& whole_;
  Transport* transport_;
  Deadline deadline_{parts_};
  Hosts hosts_{world().hosts};
  bool direct_;
  bool is_mapped_ = false;
  std::size_t eager_bytes_;
  int spins_;
  bool reads_peer_memory_ = false;  // in this round, UCX may take data straight from where a peer's program keeps it
  Transport* other_transport_ = nullptr;
  CombineRoute route_{hosts_, rank(), radix()};
  Stats totals_;
  std::array<ByteView, kMaxDirectRanks> messages_;
  Subtrees subtrees_{size(), hosts_.are_nested()};
  std::vector<ByteView> bundles_;
  ByteWriter shared_;
};

}  // namespace dictcomm::detail
