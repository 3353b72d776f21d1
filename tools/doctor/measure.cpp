#include "tools/doctor/measure.hpp"

#include <bit>

#include "base/buffer_pool.hpp"
#include "base/hash.hpp"
#include "runtime/device/probe.hpp"

namespace dictcomm::detail::doctor {
namespace {

using Clock = std::chrono::steady_clock;
using Pattern = std::vector<std::uint64_t>;

constexpr std::size_t kPingBytes = 16;
constexpr int kLargeMessages = 3;

std::size_t pair_count(int ranks) { return static_cast<std::size_t>(ranks) * (ranks - 1); }
std::size_t round_trips(int ranks) { return std::clamp<std::size_t>(20'000 / pair_count(ranks), 5, 201); }

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(std::max(Clock::now() - start, Clock::duration(1))).count();
}

Pattern pattern(int from, int to, int round, std::size_t bytes) {
  return trial_pattern(mix_hash(mix_hash(mix_hash(0, from), to), round), bytes);
}

/// One rank's part in the measurements. Every rank goes through the steps of every pair, as a direct transfer between
/// devices needs them all; for the rest, a step between two others is nothing.
class Meter {
 public:
  Meter(Group& group, Devices* devices)
      : group_(group),
        devices_(devices),
        link_(devices != nullptr ? devices->link() : nullptr),
        me_(group.rank()),
        bytes_(message_bytes(group.size())),
        findings_(group.size()) {
    if (!takes_part(me_)) return;
    if (link_ != nullptr) stream_.emplace(devices->gpu()->api());
    for (Memory* memory : {&source_, &target_})
      *memory = link_ != nullptr ? devices->gpu()->scratch(bytes_, group.waiter()) : allocate_buffer(bytes_);
  }

  std::vector<std::optional<Measurement>> run() {
    const int size = group_.size();
    for (int from = 0; from < size; ++from) {
      // Between two of these, one sender visits its peers in turn, and so only one pair is ever busy.
      group_.start(group_.world().settings.timeout);
      group_.synchronise();
      for (int to = 0; to < size; ++to) {
        if (!is_measured(from, to)) continue;
        group_.start(group_.world().settings.timeout);
        measure_latency(from, to);
        for (int round = 1; round <= kLargeMessages; ++round) measure_bandwidth(from, to, round);
        signal(to, from);
      }
    }
    return share_findings();
  }

 private:
  bool takes_part(int rank) const { return link_ == nullptr || link_->has_device(rank); }
  bool is_measured(int from, int to) const { return from != to && takes_part(from) && takes_part(to); }

  void measure_latency(int from, int to) {
    const int peer = me_ == from ? to : me_ == to ? from : -1;
    std::vector<double> seconds(round_trips(group_.size()));
    const std::size_t bytes = seconds.size() * kPingBytes;
    signal(from, to);
    if (peer >= 0) {
      store(pattern(me_, peer, 0, bytes), source_);
      clear_target(bytes);
    }
    signal(to, from);
    for (std::size_t trip = 0; trip < seconds.size(); ++trip) {
      const Clock::time_point start = Clock::now();
      carry(from, to, trip * kPingBytes, kPingBytes);
      carry(to, from, trip * kPingBytes, kPingBytes);
      seconds[trip] = seconds_since(start);
    }
    if (peer >= 0) check_target(peer, 0, bytes);
    std::ranges::sort(seconds);
    if (me_ == from) findings_[to].latency_us = seconds[seconds.size() / 2] / 2 * 1e6;
  }

  void measure_bandwidth(int from, int to, int round) {
    if (me_ == from) store(pattern(from, to, round, bytes_), source_);
    if (me_ == to) clear_target(bytes_);
    // Both ends are awake when the clock starts.
    signal(from, to);
    signal(to, from);
    const Clock::time_point start = Clock::now();
    carry(from, to, 0, bytes_);
    signal(to, from);
    const double gb_per_s = static_cast<double>(bytes_) / seconds_since(start) / 1e9;
    if (me_ == from) findings_[to].gb_per_s = std::max(findings_[to].gb_per_s, gb_per_s);
    signal(from, to);  // the check must not take the core on which the sender has yet to stop its clock
    if (me_ == to) check_target(from, round, bytes_);
  }

  /// From one rank's source to the same place in the other's target.
  void carry(int from, int to, std::size_t offset, std::size_t bytes) {
    const Memory& memory = me_ == from ? source_ : target_;
    const bool is_mine = me_ == from || me_ == to;
    const std::span<std::byte> place = is_mine ? std::span(memory.get() + offset, bytes) : std::span<std::byte>();
    if (link_ != nullptr) {
      const DeviceMessage message{me_ == from ? to : from, place, memory};
      link_->transfer({&message, me_ == from ? 1U : 0U}, {&message, me_ == to ? 1U : 0U}, bytes);
    } else if (is_mine) {
      group_.release();
      me_ == from ? group_.send(to, std::array{ByteView(place)}) : group_.receive(from, place, memory);
      group_.wait();
    }
  }

  void signal(int from, int to) {
    static constexpr std::byte kSignal[1]{};
    if (me_ != from && me_ != to) return;
    group_.release();
    me_ == from ? group_.send(to, std::array{ByteView(kSignal)}) : group_.fetch(from, sizeof kSignal, signal_);
    group_.wait();
  }

  void store(const Pattern& words, const Memory& memory) {
    const ByteView bytes = std::as_bytes(std::span(words));
    if (link_ == nullptr) {
      std::memcpy(memory.get(), bytes.data(), bytes.size());
      return;
    }
    Queue queue = devices_->queue(stream_->get());
    queue.upload(bytes.data(), queue.keep(memory), bytes.size());
    queue.finish();
  }

  void clear_target(std::size_t bytes) { store(Pattern(bytes / sizeof(std::uint64_t)), target_); }

  void check_target(int from, int round, std::size_t bytes) {
    Pattern arrived(bytes / sizeof(std::uint64_t));
    if (link_ == nullptr) {
      std::memcpy(arrived.data(), target_.get(), bytes);
    } else {
      devices_->queue(stream_->get()).download(target_.get(), reinterpret_cast<std::byte*>(arrived.data()), bytes);
    }
    if (arrived != pattern(from, me_, round, bytes)) findings_[from].intact = false;
  }

  std::vector<std::optional<Measurement>> share_findings() {
    const int size = group_.size();
    std::vector<Measurement> all;
    group_.start(group_.world().settings.timeout);
    for (const ByteView row : group_.share(std::as_bytes(std::span(findings_)))) {
      ByteReader reader(row);
      for (int peer = 0; peer < size; ++peer) all.push_back(reader.get<Measurement>());
    }
    std::vector<std::optional<Measurement>> table(all.size());
    for (int from = 0; from < size; ++from) {
      for (int to = 0; to < size; ++to) {
        const Measurement& sent = all[from * size + to];
        if (is_measured(from, to))
          table[from * size + to] = {sent.latency_us, sent.gb_per_s, all[to * size + from].intact};
      }
    }
    return table;
  }

  Group& group_;
  Devices* devices_;
  DeviceLink* link_;  // null for host memory
  int me_;
  std::size_t bytes_;
  std::vector<Measurement>
      findings_;  // for each peer: the speed of what went to it, and the state of what came from it
  std::optional<DeviceStream> stream_;
  Memory source_;
  Memory target_;
  ByteView signal_;
};

}  // namespace

std::size_t message_bytes(int ranks) {
  return std::clamp<std::size_t>(std::bit_floor((512U << 20) / pair_count(ranks)), 64 << 10, 16 << 20);
}

std::vector<std::optional<Measurement>> measure_pairs(Group& group, Devices* devices) {
  Meter meter(group, devices);
  try {
    return meter.run();
  } catch (const std::exception& error) {
    // While the meter's memory, which the transports may be using, is still there.
    if (devices != nullptr) devices->abandon();
    group.abandon(Error(Errc::peer_failed, error.what(), {group.rank()}));
    throw;
  }
}

}  // namespace dictcomm::detail::doctor
