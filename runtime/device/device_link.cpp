// The one DeviceLink: it probes each pair of ranks, and then picks the direct or the staged path for it.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "base/rank_list.hpp"
#include "runtime/device/direct_link.hpp"
#include "runtime/device/peer_arenas.hpp"
#include "runtime/device/probe.hpp"
#include "runtime/device/staging.hpp"

namespace dictcomm::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kNamedPairs = 4;
constexpr int kHeats = 3;

template <class Predicate>
std::vector<DeviceMessage> select(DeviceMessages messages, Predicate predicate) {
  std::vector<DeviceMessage> chosen;
  std::ranges::copy_if(messages, std::back_inserter(chosen),
                       [&](const DeviceMessage& message) { return predicate(message.peer); });
  return chosen;
}

class ProbedLink final : public DeviceLink {
 public:
  /// All ranks call this together, in a world of two or more. `gpu` is null on one without a device. Throws `device`.
  ProbedLink(Group& group, Gpu* gpu, Probe probe);

  void transfer(DeviceMessages sends, DeviceMessages receives, std::size_t largest) override;
  std::span<std::byte* const> arenas() const override {
    return arena_verdict_ == Verdict::direct && all_direct_ ? peer_arenas_->all() : std::span<std::byte* const>();
  }
  void transfer_again(DeviceMessages sends, DeviceMessages receives, std::size_t largest) override;
  bool has_device(int rank) const override { return has_device_[rank]; }
  bool all_have_devices() const override { return std::ranges::count(has_device_, false) == 0; }
  Verdict verdict(int from, int to) const override { return verdicts_[index(from, to)]; }
  std::string path(int peer) const override;
  std::chrono::nanoseconds probe_time() const override { return probe_time_; }

 private:
  std::size_t index(int from, int to) const { return static_cast<std::size_t>(from) * has_device_.size() + to; }
  int outer(int rank) const { return group_.world().outer(rank); }
  std::uint64_t meet();
  void start_direct();
  void demote(int from, int to, Verdict found);
  void probe_staged(Probe& probe, int shift, std::uint64_t nonce);
  void probe_direct(Probe& probe, int shift, std::uint64_t nonce);
  void race(const Probe& probe, int shift, bool within_hosts);
  bool transfer_direct(DeviceMessages sends, DeviceMessages receives, std::size_t largest);
  void report_faults();
  void judge_arenas(Verdict found);

  Group& group_;
  Gpu* gpu_;
  std::vector<bool> has_device_;
  std::vector<Verdict> verdicts_;
  bool any_direct_ = false;
  bool all_direct_ = false;
  Verdict arena_verdict_ = Verdict::not_wanted;
  // Up to here, the checksums and their exchanges would cost more than staging does.
  std::size_t largest_staged_ = group_.settings().eager_bytes;
  bool has_warned_ = false;
  std::chrono::nanoseconds probe_time_{};
  std::optional<Staging> staging_;
  std::optional<DirectLink> direct_;
  std::optional<PeerArenas> peer_arenas_;
};

ProbedLink::ProbedLink(Group& group, Gpu* gpu, Probe probe) : group_(group), gpu_(gpu) {
  std::uint64_t nonce = meet();
  staging_.emplace(group, gpu);
  start_direct();
  const Clock::time_point start = Clock::now();
  const bool must_be_fast = group.settings().device_path == DevicePath::automatic && group.settings().direct_speed != 0;
  for (int shift = 1; shift < group.size(); ++shift) {
    probe_staged(probe, shift, nonce++);
    if (!direct_) continue;
    probe_direct(probe, shift, nonce++);
    if (!must_be_fast) continue;
    race(probe, shift, true);
    race(probe, shift, false);
  }
  report_faults();
  // A reduction of more ranks takes several steps, which could not be repeated. A pair makes none.
  if (all_direct_ && !group.is_pair() && group.world().is_one_host() &&
      group.size() <= std::min(group.radix(), ReduceTask::kMaxOperands))
    judge_arenas(peer_arenas_.emplace(group, *gpu, direct_->arena(), probe, nonce + 4 * group.size()).verdict());
  probe_time_ = Clock::now() - start;
}

/// Rules out the pairs that need no trial, and gives a number that is fresh and the same on all ranks.
std::uint64_t ProbedLink::meet() {
  const World& world = group_.world();
  ByteWriter mine;
  mine.put(std::random_device()());
  mine.put_text(gpu_ != nullptr ? gpu_->api().uuid() : "");
  std::uint64_t nonce = 0;
  ByteWriter out_of_reach;
  for (const ByteView theirs : group_.share(mine.view())) {
    const auto peer = static_cast<int>(has_device_.size());
    ByteReader reader(theirs);
    nonce = nonce * 0x100000001U + reader.get<unsigned>();
    const std::string_view uuid = reader.get_text();
    has_device_.push_back(!uuid.empty());
    if (gpu_ != nullptr && world.hosts[peer] == world.hosts[world.rank] && !gpu_->api().may_reach(uuid))
      out_of_reach.put(peer);
  }
  const bool is_wanted = group_.settings().device_path != DevicePath::staged;
  for (int from = 0; from < world.size; ++from) {
    for (int to = 0; to < world.size; ++to) {
      verdicts_.push_back(!has_device(from) || !has_device(to) ? Verdict::no_device
                          : is_wanted                          ? Verdict::direct
                                                               : Verdict::not_wanted);
    }
  }
  int rank = 0;
  for (const ByteView theirs : group_.share(out_of_reach.view())) {
    for (ByteReader reader(theirs); reader.left() != 0;) {
      const int peer = reader.get<int>();
      demote(rank, peer, Verdict::no_peer_access);
      demote(peer, rank, Verdict::no_peer_access);
    }
    ++rank;
  }
  return nonce;
}

/// Only on the ranks that are still in a direct pair.
void ProbedLink::start_direct() {
  const int size = group_.size();
  std::vector<bool> is_needed(size);
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      if (from != to && verdict(from, to) == Verdict::direct) is_needed[from] = is_needed[to] = true;
    }
  }
  direct_.reset();
  if (std::ranges::count(is_needed, true) == 0) return;
  direct_.emplace(group_, is_needed[group_.rank()] ? gpu_ : nullptr);
  for (int rank = 0; rank < size; ++rank) {
    for (int peer = 0; peer < size; ++peer) {
      demote(rank, peer, direct_->readiness(rank));
      demote(peer, rank, direct_->readiness(rank));
    }
  }
}

/// The first reason stands.
void ProbedLink::demote(int from, int to, Verdict found) {
  if (Verdict& standing = verdicts_.at(index(from, to)); standing == Verdict::direct) standing = found;
}

/// Tries the pairs from each rank to the one `shift` further on.
void ProbedLink::probe_staged(Probe& probe, int shift, std::uint64_t nonce) {
  const int size = group_.size();
  const int me = group_.rank();
  const int next = has_device(me) ? (me + shift) % size : -1;
  const int previous = has_device((me + size - shift) % size) ? (me + size - shift) % size : -1;
  probe.prepare(next, previous, nonce);
  for (int part = 0; part < Probe::kParts; ++part)
    staging_->transfer(probe.send(next, part), probe.receive(previous, part));
  const Verdict mine = probe.judge();
  const std::vector<ByteView> all = group_.share(std::as_bytes(std::span(&mine, 1)));
  for (int to = 0; to < size; ++to) {
    const Verdict found = ByteReader(all[to]).get_enum(Verdict::nothing_arrived);
    if (found == Verdict::direct) continue;
    const int sender = outer((to + size - shift) % size);
    throw Error(Errc::device,
                fmt::format("device memory cannot go from rank {} to rank {} even through the host: {}; check those "
                            "GPUs and their driver",
                            sender, outer(to), reason(found)),
                {std::min(sender, outer(to)), std::max(sender, outer(to))});
  }
}

void ProbedLink::probe_direct(Probe& probe, int shift, std::uint64_t nonce) {
  const int size = group_.size();
  const int me = group_.rank();
  const int to = (me + shift) % size;
  const int from = (me + size - shift) % size;
  const int next = verdict(me, to) == Verdict::direct ? to : -1;
  const int previous = verdict(from, me) == Verdict::direct ? from : -1;
  const auto direct_before = std::ranges::count(verdicts_, Verdict::direct);
  probe.prepare(next, previous, nonce);
  DirectLink::Outcome outcome;
  int parts = 0;
  for (; parts < Probe::kParts && outcome.stuck.empty(); ++parts)
    outcome = direct_->transfer(probe.send(next, parts), probe.receive(previous, parts), probe.part_bytes(parts), true);
  const auto awaits = [&outcome](int peer) { return std::ranges::count(outcome.awaited, peer) != 0; };
  // With one peer on both sides, a wait does not say which way is stuck, and so the data has to.
  const bool one_peer = to == from;
  // What came in, and what went out.
  const std::array mine{awaits(from) && !one_peer ? Verdict::nothing_arrived : probe.judge(parts),
                        awaits(to) ? Verdict::nothing_arrived : Verdict::direct};
  std::vector<ByteReader> findings;
  for (const ByteView theirs : group_.share(std::as_bytes(std::span(mine)))) findings.emplace_back(theirs);
  for (int rank = 0; rank < size; ++rank)
    demote((rank + size - shift) % size, rank, findings[rank].get_enum(Verdict::nothing_arrived));
  for (int rank = 0; rank < size; ++rank) {
    const int peer = (rank + shift) % size;
    const Verdict found = findings[rank].get_enum(Verdict::nothing_arrived);
    const bool explained =
        verdict(rank, peer) == Verdict::nothing_arrived || verdict(peer, rank) == Verdict::nothing_arrived;
    if (one_peer && explained) continue;
    demote(rank, peer, found);
    if (one_peer) demote(peer, rank, found);
  }
  // A transfer cannot be cancelled, so the worker goes with it.
  if (outcome.stuck.empty()) return;
  start_direct();
  // The pairs that were not stuck have yet to carry the later parts.
  if (direct_ && std::ranges::count(verdicts_, Verdict::direct) < direct_before)
    probe_direct(probe, shift, nonce + size * 2);
}

/// Times both paths for the direct pairs that are `shift` apart, and within or between hosts. They run side by side, as
/// in a call, so the slowest speaks for them all.
void ProbedLink::race(const Probe& probe, int shift, bool within_hosts) {
  const World& world = group_.world();
  const auto after = [&](int rank) { return (rank + shift) % world.size; };
  std::vector<int> senders;
  for (int rank = 0; rank < world.size; ++rank) {
    if (verdict(rank, after(rank)) == Verdict::direct &&
        (world.hosts[rank] == world.hosts[after(rank)]) == within_hosts)
      senders.push_back(rank);
  }
  if (senders.empty()) return;
  const int before = (world.rank + world.size - shift) % world.size;
  const int to = std::ranges::binary_search(senders, world.rank) ? after(world.rank) : -1;
  const int from = std::ranges::binary_search(senders, before) ? before : -1;
  const auto time = [this](const std::function<void()>& transfer) {
    group_.synchronise();
    const Clock::time_point start = Clock::now();
    transfer();
    const double mine = std::chrono::duration<double>(Clock::now() - start).count();
    double longest = 0;
    for (const ByteView theirs : group_.share(std::as_bytes(std::span(&mine, 1))))
      longest = std::max(longest, ByteReader(theirs).get<double>());
    return longest;
  };
  const auto direct_wins = [&](int part) {
    const std::vector<DeviceMessage> sends = probe.send(to, part);
    const std::vector<DeviceMessage> receives = probe.receive(from, part);
    double direct = std::numeric_limits<double>::infinity();
    double staged = direct;
    for (int heat = 0; heat < kHeats; ++heat) {
      direct = std::min(direct, time([&] { transfer_direct(sends, receives, probe.part_bytes(part)); }));
      staged = std::min(staged, time([&] { staging_->transfer(sends, receives); }));
    }
    return 100 * staged >= static_cast<double>(group_.settings().direct_speed) * direct;
  };
  constexpr int kLarge = Probe::kParts - 1;
  if (!direct_wins(kLarge)) {
    for (const int rank : senders) demote(rank, after(rank), Verdict::slower);
  } else if (!direct_wins(kLarge - 1)) {
    const auto between = std::sqrt(probe.part_bytes(kLarge - 1) * probe.part_bytes(kLarge));
    largest_staged_ = std::max(largest_staged_, static_cast<std::size_t>(between));
  }
}

void ProbedLink::transfer(DeviceMessages sends, DeviceMessages receives, std::size_t largest) {
  const int me = group_.rank();
  if (!any_direct_ || largest <= largest_staged_) return staging_->transfer(sends, receives);
  const auto goes_direct = [&](int peer) { return verdict(me, peer) == Verdict::direct; };
  const auto comes_direct = [&](int peer) { return verdict(peer, me) == Verdict::direct; };
  if (!transfer_direct(select(sends, goes_direct), select(receives, comes_direct), largest)) report_faults();
  // These now include the pairs that were just demoted.
  staging_->transfer(select(sends, std::not_fn(goes_direct)), select(receives, std::not_fn(comes_direct)));
}

void ProbedLink::transfer_again(DeviceMessages sends, DeviceMessages receives, std::size_t largest) {
  transfer(sends, receives, largest);  // which names the pair, if the fault strikes copies too
  judge_arenas(Verdict::damaged_in_flight);
}

void ProbedLink::judge_arenas(Verdict found) {
  arena_verdict_ = found;
  if (!is_faulty(found) || std::exchange(has_warned_, true) || group_.rank() != 0) return;
  group_.world().warn(
      fmt::format("kernels cannot read the other GPUs' memory ({}). Reductions now copy it first, so results are right "
                  "but slower; {}",
                  reason(found), kFaultyLinkAdvice));
}

/// False if some pair has been demoted.
bool ProbedLink::transfer_direct(DeviceMessages sends, DeviceMessages receives, std::size_t largest) {
  DirectLink::Outcome outcome = direct_->transfer(sends, receives, largest);
  if (!outcome.stuck.empty()) {
    for (int& rank : outcome.stuck) rank = outer(rank);
    throw Error(Errc::device,
                fmt::format("GPU-to-GPU transfers never finished on {}; {}, or set DICTCOMM_DEVICE_PATH=staged",
                            rank_list(outcome.stuck), kFaultyLinkAdvice),
                outcome.stuck);
  }
  for (const auto& [from, to] : outcome.damaged) demote(from, to, Verdict::damaged_in_flight);
  return outcome.damaged.empty();
}

void ProbedLink::report_faults() {
  const bool must_be_direct = group_.settings().device_path == DevicePath::direct;
  std::string pairs;
  std::vector<int> ranks;
  int count = 0;
  bool any_faulty = false;
  any_direct_ = false;
  all_direct_ = true;
  for (int from = 0; from < group_.size(); ++from) {
    for (int to = 0; to < group_.size(); ++to) {
      if (from == to) continue;
      const Verdict found = verdict(from, to);
      any_direct_ |= found == Verdict::direct;
      all_direct_ &= found == Verdict::direct;
      any_faulty |= is_faulty(found);
      if (!is_faulty(found) && (!must_be_direct || found == Verdict::direct || found == Verdict::no_device)) continue;
      if (++count <= kNamedPairs)
        pairs += fmt::format("{}from rank {} to rank {} ({})", count == 1 ? "" : ", ", outer(from), outer(to),
                             reason(found));
      ranks.insert(ranks.end(), {outer(from), outer(to)});
    }
  }
  const std::string trouble = direct_ ? direct_->trouble() : "";
  if (count == 0 && trouble.empty()) return;
  if (count > kNamedPairs) pairs += fmt::format(" and between {} more pairs", count - kNamedPairs);
  if (must_be_direct) {
    std::ranges::sort(ranks);
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    throw Error(Errc::device,
                fmt::format("the device path is set to direct, but there is none {}{}{}", pairs,
                            any_faulty || !trouble.empty() ? "; " : "", any_faulty ? kFaultyLinkAdvice : trouble),
                ranks);
  }
  if (std::exchange(has_warned_, true) || group_.rank() != 0) return;
  if (count == 0) {
    return group_.world().warn(
        fmt::format("GPU memory goes through the host, so results are right but slower: {}", trouble));
  }
  group_.world().warn(
      fmt::format("GPU-to-GPU copies fail {}. That traffic now goes through the host, so results are right but slower; "
                  "{}. `dictcomm doctor` tests every pair",
                  pairs, kFaultyLinkAdvice));
}

std::string ProbedLink::path(int peer) const {
  const Verdict found = verdict(group_.rank(), peer);
  if (found == Verdict::direct)
    return fmt::format("direct ({}{})", direct_->transports(peer), arenas().empty() ? "" : ", peer reads");
  const bool has_cause = found == Verdict::cannot_start && direct_;
  return fmt::format("staged: {}{}", reason(found), has_cause ? "; " + direct_->trouble() : "");
}

}  // namespace

DeviceLink* Devices::link(Call& call, Stream stream) {
  if (!link_ && group_.size() > 1) {
    std::optional<Probe> probe;
    call.vote([&] {
      if (gpu() != nullptr) queue(stream);
      probe.emplace(group_, gpu());
    });
    link_ = std::make_unique<ProbedLink>(group_, gpu(), std::move(probe.value()));
  }
  return link();
}

DeviceLink* Devices::link() {
  if (!link_ && group_.size() > 1) link_ = std::make_unique<ProbedLink>(group_, gpu(), Probe(group_, gpu()));
  return link_.get();
}

}  // namespace dictcomm::detail
