#include "runtime/device/device_link.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <random>

#include "runtime/device/probe.hpp"
#include "transports/device/queue.hpp"
#include "transports/rank_list.hpp"

namespace dictcomm::detail {
namespace {

constexpr int kNamedPairs = 4;

template <class Predicate>
std::vector<DeviceMessage> select(DeviceMessages messages, Predicate predicate) {
  std::vector<DeviceMessage> chosen;
  std::ranges::copy_if(messages, std::back_inserter(chosen),
                       [&](const DeviceMessage& message) { return predicate(message.peer); });
  return chosen;
}

}  // namespace

DeviceLink::DeviceLink(Exchange& exchange, Gpu* gpu) : exchange_(exchange), gpu_(gpu) {
  const int size = exchange.size();
  ByteWriter mine;
  mine.put(std::random_device()());
  mine.put(gpu != nullptr);
  std::uint64_t nonce = 0;
  for (const ByteView theirs : exchange.share(mine.view())) {
    ByteReader reader(theirs);
    nonce = nonce * 0x100000001U + reader.get<unsigned>();
    has_device_.push_back(reader.get_enum(true));
  }
  if (gpu != nullptr) stream_.emplace(gpu->api());
  staging_.emplace(exchange, gpu);
  if (exchange.settings().device_path != DevicePath::staged) direct_.emplace(exchange, gpu);
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      verdicts_.push_back(!has_device(from) || !has_device(to)               ? Verdict::no_device
                          : !direct_                                         ? Verdict::not_wanted
                          : !direct_->reaches(from) || !direct_->reaches(to) ? Verdict::no_cuda_in_ucx
                                                                             : Verdict::direct);
    }
  }

  const auto start = std::chrono::steady_clock::now();
  for (int shift = 1; shift < size; ++shift) {
    probe_staged(shift, nonce++);
    if (direct_) probe_direct(shift, nonce++);
  }
  probe_time_ = std::chrono::steady_clock::now() - start;
  report_faults();
}

/// Tries the pairs from each rank to the one `shift` further on.
void DeviceLink::probe_staged(int shift, std::uint64_t nonce) {
  const int size = exchange_.size();
  const int me = exchange_.rank();
  const int from = (me + size - shift) % size;
  Probe probe(exchange_, gpu_, has_device(me) ? (me + shift) % size : -1, has_device(from) ? from : -1, nonce);
  const std::vector<DeviceMessage> sends = probe.sends();
  const std::vector<DeviceMessage> receives = probe.receives();
  const auto only = [](DeviceMessages messages, std::size_t i) {
    return i < messages.size() ? messages.subspan(i, 1) : DeviceMessages();
  };
  for (std::size_t i = 0; i < std::max(sends.size(), receives.size()); ++i)
    staging_->transfer(only(sends, i), only(receives, i));
  const Verdict mine = probe.judge();
  const std::vector<ByteView> all = exchange_.share(std::as_bytes(std::span(&mine, 1)));
  for (int to = 0; to < size; ++to) {
    const Verdict found = ByteReader(all[to]).get_enum(Verdict::nothing_arrived);
    if (found == Verdict::direct) continue;
    const int sender = (to + size - shift) % size;
    throw Error(Errc::device,
                fmt::format("device memory cannot go from rank {} to rank {} even through the host: {}; check those "
                            "GPUs and their driver",
                            sender, to, reason(found)),
                {std::min(sender, to), std::max(sender, to)});
  }
}

void DeviceLink::probe_direct(int shift, std::uint64_t nonce) {
  const int size = exchange_.size();
  const int me = exchange_.rank();
  const int to = (me + shift) % size;
  const int from = (me + size - shift) % size;
  Probe probe(exchange_, gpu_, verdict(me, to) == Verdict::direct ? to : -1,
              verdict(from, me) == Verdict::direct ? from : -1, nonce);
  const DirectLink::Outcome outcome = direct_->transfer(
      probe.sends(), probe.receives(), [] {}, [](ByteWriter& /*report*/) {});
  const auto awaits = [&outcome](int peer) { return std::ranges::count(outcome.awaited, peer) != 0; };
  // With one peer on both sides, a wait does not say which way is stuck, and so the data has to.
  const bool one_peer = to == from;
  // What came in, and what went out.
  const std::array mine{awaits(from) && !one_peer ? Verdict::nothing_arrived : probe.judge(),
                        awaits(to) ? Verdict::nothing_arrived : Verdict::direct};
  std::vector<ByteReader> findings;
  for (const ByteView theirs : exchange_.share(std::as_bytes(std::span(mine)))) findings.emplace_back(theirs);
  const auto demote = [this](int sender, int receiver, Verdict found) {
    if (verdict(sender, receiver) == Verdict::direct) verdicts_[index(sender, receiver)] = found;
  };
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
  if (!outcome.stuck.empty()) direct_.emplace(exchange_, gpu_);
}

void DeviceLink::transfer(DeviceMessages sends, DeviceMessages receives, std::size_t largest) {
  const int me = exchange_.rank();
  // For a small payload, the checksums and their two exchanges would cost more than staging does.
  if (!any_direct_ || largest <= exchange_.settings().ride_bytes) return staging_->transfer(sends, receives);
  const auto goes_direct = [&](int peer) { return verdict(me, peer) == Verdict::direct; };
  const auto comes_direct = [&](int peer) { return verdict(peer, me) == Verdict::direct; };
  transfer_direct(select(sends, goes_direct), select(receives, comes_direct));
  // These now include the pairs that were just demoted.
  staging_->transfer(select(sends, std::not_fn(goes_direct)), select(receives, std::not_fn(comes_direct)));
}

void DeviceLink::transfer_direct(DeviceMessages sends, DeviceMessages receives) {
  const int me = exchange_.rank();
  const Waiter waiter = [this](const std::function<bool()>& done) { exchange_.wait_until(done); };
  std::optional<Queue> queue;
  if (gpu_ != nullptr) queue.emplace(*gpu_, stream_->get(), waiter);
  const auto start_checksums = [&queue](DeviceMessages messages) {
    std::vector<Memory> sums;
    for (const DeviceMessage& message : messages) {
      const bool is_repeat = !sums.empty() && message.bytes.data() == messages[0].bytes.data();
      queue->keep(message.owner);
      sums.push_back(is_repeat ? sums[0] : queue->checksum(message.bytes));
    }
    return sums;
  };
  const std::vector<Memory> sent = start_checksums(sends);  // while they travel
  std::vector<Memory> received;
  const DirectLink::Outcome outcome = direct_->transfer(
      sends, receives, [&] { received = start_checksums(receives); },
      [&](ByteWriter& report) {
        if (queue) queue->finish();
        for (std::size_t i = 0; i < sends.size(); ++i)
          report.put(std::array{static_cast<std::uint64_t>(sends[i].peer), Queue::checksum_of(sent[i])});
      });
  if (!outcome.stuck.empty()) {
    throw Error(Errc::device,
                fmt::format("GPU-to-GPU transfers never finished on {}; {}, or set DICTCOMM_DEVICE_PATH=staged",
                            rank_list(outcome.stuck), kFaultyLinkAdvice),
                outcome.stuck);
  }

  ByteWriter damaged;
  for (std::size_t i = 0; i < receives.size(); ++i) {
    const std::array expected{static_cast<std::uint64_t>(me), Queue::checksum_of(received[i])};
    bool matches = false;
    for (ByteReader reader(outcome.reports[receives[i].peer]); reader.left() != 0;)
      matches |= reader.get<std::array<std::uint64_t, 2>>() == expected;
    if (!matches) damaged.put(receives[i].peer);
  }
  // This is the acknowledgement too: until now, every sender has kept its source.
  bool any_damaged = false;
  int to = 0;
  for (const ByteView theirs : exchange_.share(damaged.view())) {
    for (ByteReader reader(theirs); reader.left() != 0; any_damaged = true)
      verdicts_.at(index(reader.get<int>(), to)) = Verdict::damaged_in_flight;
    ++to;
  }
  if (any_damaged) report_faults();
}

void DeviceLink::report_faults() {
  const bool must_be_direct = exchange_.settings().device_path == DevicePath::direct;
  std::string pairs;
  std::vector<int> ranks;
  int count = 0;
  bool any_faulty = false;
  any_direct_ = false;
  for (int from = 0; from < exchange_.size(); ++from) {
    for (int to = 0; to < exchange_.size(); ++to) {
      if (from == to) continue;
      const Verdict found = verdict(from, to);
      any_direct_ |= found == Verdict::direct;
      any_faulty |= is_faulty(found);
      if (!is_faulty(found) && (!must_be_direct || found == Verdict::direct || found == Verdict::no_device)) continue;
      if (++count <= kNamedPairs)
        pairs += fmt::format("{}from rank {} to rank {} ({})", count == 1 ? "" : ", ", from, to, reason(found));
      ranks.insert(ranks.end(), {from, to});
    }
  }
  if (count == 0) return;
  if (count > kNamedPairs) pairs += fmt::format(" and between {} more pairs", count - kNamedPairs);
  if (must_be_direct) {
    std::ranges::sort(ranks);
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    throw Error(Errc::device,
                fmt::format("the device path is set to direct, but there is none {}{}{}", pairs, any_faulty ? "; " : "",
                            any_faulty ? kFaultyLinkAdvice : ""),
                ranks);
  }
  if (std::exchange(has_warned_, true) || exchange_.rank() != 0) return;
  exchange_.world().warn(
      fmt::format("GPU-to-GPU copies fail {}. That traffic now goes through the host, so results are right but slower; "
                  "{}. `dictcomm doctor` tests every pair",
                  pairs, kFaultyLinkAdvice));
}

std::string DeviceLink::path(int peer) const {
  const Verdict found = verdict(exchange_.rank(), peer);
  return found == Verdict::direct ? "direct (" + direct_->transports(peer) + ")"
                                  : "staged: " + std::string(reason(found));
}

}  // namespace dictcomm::detail
