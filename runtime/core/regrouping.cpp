#include "runtime/core/regrouping.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace dictcomm::detail {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

Regrouping::Regrouping(const Group& abandoned, std::string title, const Timeout& timeout)
    : old_(abandoned.parts()),
      title_(std::move(title)),
      timeout_(std::min(timeout.value_or(old_.world.settings.timeout), kLongestTimeout)),
      deadline_(old_.clock->now() + timeout_),
      world_(old_.world) {}

milliseconds Regrouping::time_left() const {
  return std::max(std::chrono::ceil<milliseconds>(deadline_ - old_.clock->now()), 1ms);
}

template <class Work>
auto Regrouping::leave_if_it_throws(Work work) {
  try {
    return work();
  } catch (const Error& error) {
    if (old_.detector) old_.detector->leave(error.recoverable() ? Error(Errc::peer_failed, error.what()) : error);
    std::vector<int> ranks;
    for (int rank = 0; rank < old_.world.size; ++rank) {
      const auto is_it = [&](int now) {
        return now < world_.size && world_.original(now) == old_.world.original(rank);
      };
      if (std::ranges::any_of(error.ranks(), is_it)) ranks.push_back(rank);
    }
    const bool is_renumbered = world_.size != old_.world.size && !ranks.empty();
    throw Error(error.code(),
                fmt::format("{}: {}{}", title_, is_renumbered ? "among the survivors, " : "", error.what()), ranks);
  } catch (const std::exception& error) {
    const Error why(Errc::peer_failed, fmt::format("{} failed: {}", world_.name({world_.rank}), error.what()));
    if (old_.detector) old_.detector->leave(why);
    throw Error(why.code(), fmt::format("{}: {}", title_, why.what()), {old_.world.rank});
  }
}

/// The control threads agree by themselves, so only a rank that is silent can hold this up.
template <class Poll>
auto Regrouping::await_agreement(Poll poll) {
  FailureDetector& detector = *old_.detector;
  const milliseconds warn_after = std::min(world_.settings.warn_after, timeout_ / 2);
  std::optional<Time> asked;
  for (bool has_warned = false;;) {
    const Time before = old_.clock->now();
    if (auto agreed = poll(before + kInterruptionPeriod)) return std::move(*agreed);
    if (world_.interrupted && world_.interrupted()) throw interruption(world_);
    const Time now = old_.clock->now();
    if (now - before > kAbsence) {
      deadline_ += now - before;
      asked.reset();
    }
    const milliseconds limit = has_warned ? timeout_ : warn_after;
    if (!asked && now < deadline_ - timeout_ + limit) continue;
    if (!asked) asked = now;
    detector.ask();
    if (now - *asked < time_to_answer(world_.size)) continue;
    const auto statuses = detector.statuses(*std::exchange(asked, std::nullopt));
    std::vector<int> silent;
    for (int rank = 0; rank < world_.size; ++rank) {
      if (rank != world_.rank && !statuses[rank] && !detector.has_gone(rank)) silent.push_back(rank);
    }
    const bool is_over = now >= deadline_;
    const std::string text =
        fmt::format("the survivors cannot agree after {}, as there is no answer from {}{}",
                    seconds(is_over ? timeout_ : limit), silent.empty() ? "some" : world_.name(silent),
                    world_.settings.shared.heartbeat_timeout()
                        ? ""
                        : "; silence counts as failure only with DICTCOMM_HEARTBEAT_TIMEOUT");
    if (is_over) throw Error(Errc::timeout, text, silent);
    has_warned = true;
    world_.warn(fmt::format("{}: {}. It times out after {}", title_, text, seconds(timeout_)));
  }
}

bool Regrouping::await_commit() {
  return leave_if_it_throws(
      [this] { return await_agreement([this](Time until) { return old_.detector->await_commit(until); }); });
}

void Regrouping::run(int min_size, const std::function<void(GroupParts)>& start) {
  leave_if_it_throws([&] {
    // Each turn but the first has fewer ranks than the one before.
    for (std::optional<Error> setback;;) {
      const int size_before = world_.size;
      if (old_.detector) find_members();
      if (setback && world_.size == size_before) throw Error(*setback);
      if (const int least = std::max(min_size, world_.settings.min_ranks); world_.size < least) {
        throw Error(Errc::peer_failed, fmt::format("too few ranks are left, as {} asks for {}",
                                                   least == min_size ? "min_size" : "--min-ranks", least));
      }
      try {
        return start(meet());
      } catch (const Error& error) {
        if (world_.size == 1 || !is_survivable(error, world_.rank)) throw;
        old_.detector->retire(error);
        setback = error;
      }
    }
  });
  if (old_.transport && !old_.detector->has_lost_a_silent_rank()) old_.transport->reclaim();
}

void Regrouping::find_members() {
  const std::vector<int> ranks = await_agreement([this](Time until) { return old_.detector->move_on(until); });
  for (int rank = 0; rank < world_.size; ++rank) {
    if (!std::ranges::binary_search(ranks, rank)) world_.lost.push_back(world_.original(rank));
  }
  std::ranges::sort(world_.lost);
  world_ = world_.of(ranks);
}

/// On a new transport: the old one may be in the middle of messages to ranks that will never read them.
GroupParts Regrouping::meet() {
  GroupParts parts{.world = world_, .clock = old_.clock, .open_transport = old_.open_transport};
  if (world_.size == 1) return parts;
  parts.detector = old_.detector;
  parts.transport = parts.open_transport(world_);
  parts.detector->offer(parts.transport->address());
  Deadline deadline(parts);
  deadline.rename("recover, among the survivors", {});
  deadline.restart(time_left());
  std::optional<std::vector<Bytes>> addresses;
  for (milliseconds limit{}; !(addresses = parts.detector->await_addresses(parts.clock->now() + limit));)
    limit = deadline.check_peers(parts.clock->now(), 1s);  // no data is on its way
  parts.transport->set_peers(world_.rank, std::move(*addresses));
  parts.world.settings.connect_timeout = time_left();
  return parts;
}

}  // namespace dictcomm::detail
