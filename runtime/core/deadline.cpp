#include "runtime/core/deadline.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/waiting.hpp"
#include "serialization/describe.hpp"

namespace dictcomm::detail {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

constexpr auto kLongestSleep = 50ms;
// A rank that died right after this call has sent all its messages, and they may yet finish the call here.
constexpr auto kLastWords = 50ms;
// Those that a rank which is gone has sent to this one need nobody else to run.
constexpr auto kOwnLastWords = 3ms;
// Another group that shares the transport may keep it from ever being idle.
constexpr auto kLongestLastWords = 500ms;
// UCX may notice a broken link before the failure detector has heard why it broke.
constexpr auto kUnexplained = 750ms;
// The failure detector drops a question that follows another within 200 ms.
constexpr auto kSecondQuestion = 300ms;
// A send or a recv that has waited for this long tells all ranks, and gets a control link to its peer.
constexpr auto kSlowTransfer = 250ms;
constexpr auto kNextWatch = 1s;

}  // namespace

std::string seconds(milliseconds time) { return fmt::format("{:g} s", static_cast<double>(time.count()) / 1e3); }

Error interruption(const World& world) {
  return {Errc::peer_aborted, world.name({world.rank}) + " was interrupted", {world.rank}};
}

bool is_survivable(const Error& why, int rank) {
  return why.code() == Errc::peer_failed || (why.code() == Errc::peer_aborted && why.ranks() != std::vector{rank});
}

std::string describe(CallSite site) {
  const std::string_view file = site.file != nullptr ? site.file : "";
  return fmt::format("{}:{}", file.substr(file.rfind('/') + 1), site.line);
}

std::string Deadline::Entry::title() const {
  if (number == 0) return std::string(kind.empty() ? "connect" : kind);
  const std::string way = peer == kAllRanks ? "" : fmt::format(" {} rank {}", kind == "send" ? "to" : "from", peer);
  return fmt::format("{} #{}{}{}", kind, number, way, label.empty() ? "" : ' ' + quote(label));
}

std::uint64_t Deadline::start(std::string_view kind, std::string_view label, int peer, CallSite site,
                              milliseconds timeout) {
  const std::uint64_t number = peer == kAllRanks ? collectives_[last_].number + 1 : ++transfers_[peer];
  call_ = peer == kAllRanks ? &collectives_[last_ ^= 1] : &transfer_;
  call_->number = number;
  call_->kind = kind;
  call_->peer = peer;
  if (!label.empty() || !call_->label.empty()) call_->label = label;
  site_ = site;
  has_met_ = false;
  restart(timeout);
  if (parts_.detector) is_transfer() ? parts_.detector->enter_transfer() : parts_.detector->enter(number + 1);
  return number;
}

void Deadline::restart(milliseconds timeout) {
  timeout_ = timeout;
  waiting_since_.reset();
  failed_since_.reset();
  lost_since_.reset();
  asked_.reset();
  has_warned_ = false;
}

milliseconds Deadline::waited(Time now) {
  if (!waiting_since_) {
    waiting_since_ = now;
    waits_seen_ = 0;
    has_announced_ = false;
    next_watch_ = std::min<milliseconds>(kSlowTransfer, timeout_ / 4);
  } else if (now - checked_ > kAbsence) {
    // A job that was suspended as a whole must not wake up to a timeout.
    *waiting_since_ += now - checked_ - kAbsence;
    lost_since_.reset();
    asked_.reset();
  }
  checked_ = now;
  return std::chrono::duration_cast<milliseconds>(now - *waiting_since_);
}

void Deadline::check_interruption() {
  if (!world_.interrupted || parts_.clock->now() < next_interruption_check_) return;
  next_interruption_check_ = parts_.clock->now() + kInterruptionPeriod;
  if (world_.interrupted()) throw interruption(world_);
}

milliseconds Deadline::check_peers(Time now, Time::duration idle) {
  check_interruption();
  if (parts_.detector->has_failure()) check_last_words(now, idle);
  const milliseconds so_far = waited(now);
  if (is_transfer()) watch_peer(so_far);
  if (!has_met_ && !failed_since_) check_for_deadlock();  // after a failure, ranks no longer wait as they announced
  if (const auto ranks = idle >= kLastWords ? parts_.transport->lost() : std::vector<int>(); !ranks.empty()) {
    if (!lost_since_) lost_since_ = now;
    if (now - *lost_since_ >= kUnexplained) {
      // The ranks that would have passed the peer's last words on may have left before it, for the same reason.
      if (const std::optional<Error> reason = parts_.detector->reason_for_leaving()) throw Error(*reason);
      throw Error(Errc::peer_failed,
                  fmt::format("rank {} has lost its connection to {}", world_.rank, world_.name(ranks)), ranks);
    }
  }
  const milliseconds limit = has_warned_ ? timeout_ : std::min(world_.settings.warn_after, timeout_ / 2);
  // News of a failure wakes no sleeper, so the sleeps grow with the wait.
  const auto sleep = std::clamp<milliseconds>(std::chrono::ceil<milliseconds>(idle / 2), 1ms, kLongestSleep);
  if (so_far < limit) return std::min({sleep, limit - so_far, failed_since_ ? kOwnLastWords : kLongestSleep});

  const std::optional<Error> missing = find_missing(now, so_far < timeout_ ? limit : timeout_);
  if (!missing) return 5ms;
  if (so_far >= timeout_) throw parts_.detector->has_failure() ? parts_.detector->failure() : *missing;
  has_warned_ = true;
  if (is_first_waiting_)
    world_.warn(fmt::format("{}: {}. It times out after {}", title(), missing->what(), seconds(timeout_)));
  return 5ms;
}

void Deadline::check_last_words(Time now, Time::duration idle) {
  FailureDetector& detector = *parts_.detector;
  if (!failed_since_) failed_since_ = now;
  Transport& transport = *parts_.transport;
  const auto has_gone = [&detector](int peer) { return detector.has_gone(peer); };
  if (std::min(idle, now - *failed_since_) >= kOwnLastWords &&
      (!transport.lost().empty() || std::ranges::any_of(transport.awaited(), has_gone))) {
    transport.abandon();  // which is slow, and so is best done while the roll is called
    throw detector.failure();
  }
  if (idle >= kLastWords || now - *failed_since_ >= kLongestLastWords) throw detector.failure();
}

control::Wait Deadline::own_wait() const {
  return {0, world_.rank, 0, call_->peer, collectives_[last_].number, title_and_site(), transfers_};
}

void Deadline::watch_peer(milliseconds so_far) {
  FailureDetector& detector = *parts_.detector;
  const int peer = transfer_.peer;
  if (so_far >= next_watch_) {
    next_watch_ = detector.watch(peer) ? milliseconds::max() : so_far + kNextWatch;
    if (!std::exchange(has_announced_, true)) detector.announce(own_wait());
  }
  // A transfer has two rounds at least, so a peer that has finished this one has been met.
  if (has_met_ || !detector.has_gone(peer)) return;
  if (detector.has_failure()) throw detector.failure();
  throw Error(Errc::peer_failed,
              world_.name({peer}) + " has ended or closed its communicator, without making this call", {peer});
}

void Deadline::check_for_deadlock() {
  const std::uint64_t heard = parts_.detector->waits_heard();
  if (std::exchange(waits_seen_, heard) == heard) return;
  if (const std::optional<Error> deadlock = find_deadlock(own_wait(), parts_.detector->waits())) throw Error(*deadlock);
}

void Deadline::check_device(Time now) {
  check_interruption();
  if (parts_.detector && parts_.detector->has_failure() && waited(now) > kUnexplained) throw parts_.detector->failure();
  if (waited(now) < timeout_) return;
  throw Error(Errc::timeout,
              fmt::format("the stream of {} is still busy after {}", world_.name({world_.rank}), seconds(timeout_)),
              {world_.rank});
}

/// A peer that is itself waiting in a transfer passes the blame on.
std::optional<Error> Deadline::blame_peer(const std::vector<std::optional<control::Status>>& statuses, Time now,
                                          milliseconds after) {
  const Waits waits = parts_.detector->waits();
  int rank = transfer_.peer;
  for (std::size_t step = 0; step < waits.size() && !has_met_ && statuses[rank] && statuses[rank]->is_waiting; ++step) {
    const auto wait = waits.find(rank);
    if (wait == waits.end() || wait->second.peer == world_.rank ||
        wait->second.collectives != statuses[rank]->entered - 1)
      break;
    rank = wait->second.peer;
  }
  const std::optional<control::Status>& status = statuses[rank];
  if (!status && now - *asked_ < time_to_answer(world_.size)) return std::nullopt;
  asked_.reset();
  is_first_waiting_ = true;
  const char* const text = !status              ? "{} does not answer after {}, so is stopped or cut off"
                           : status->is_waiting ? "{} is waiting too, after {}; check the network and UCX_NET_DEVICES"
                           : has_met_           ? "{} has arrived, but is still busy after {}"
                                                : "{} has not arrived after {}";
  return Error(Errc::timeout, fmt::format(fmt::runtime(text), world_.name({rank}), seconds(after)), {rank});
}

std::optional<Error> Deadline::find_missing(Time now, milliseconds after) {
  const milliseconds patience = time_to_answer(world_.size);
  if (!asked_) {
    asked_ = now;
    has_asked_twice_ = false;
    parts_.detector->ask();
  } else if (now - *asked_ > kSecondQuestion && !std::exchange(has_asked_twice_, true)) {
    parts_.detector->ask();
  }
  const auto statuses = parts_.detector->statuses(*asked_);
  if (is_transfer()) return blame_peer(statuses, now, after);
  std::vector<int> silent;
  std::vector<int> late;
  std::vector<int> busy;
  is_first_waiting_ = true;
  const std::uint64_t mine = call_->number + 1;
  for (int rank = 0; rank < world_.size; ++rank) {
    const auto& status = statuses[rank];
    if (rank == world_.rank || (status && status->entered > mine)) continue;
    if (!status) {
      silent.push_back(rank);
    } else if (!status->is_waiting) {  // one that waits, even in the previous call, is held up by another
      (status->entered < mine ? late : busy).push_back(rank);
    } else if (rank < world_.rank) {
      is_first_waiting_ = false;
    }
  }
  if (!silent.empty() && now - *asked_ < patience) return std::nullopt;
  if (!silent.empty() && parts_.detector->has_lost_a_rank()) {
    // Ranks that have finished this call and left are silent too, but nobody awaits them. A rank that awaits none of
    // the silent lets those that do speak first.
    std::vector<int> awaited;
    std::ranges::set_intersection(silent, parts_.transport->awaited(), std::back_inserter(awaited));
    if (awaited.empty() && now - *asked_ < 2 * patience) return std::nullopt;
    if (!awaited.empty()) silent = awaited;
  }
  asked_.reset();

  // No call ends anywhere before all ranks have entered it, so every rank has at least made this rank's previous one.
  const std::string previous = collectives_[last_ ^ 1].title();
  std::string text;
  std::vector<int> ranks;
  const auto blame = [&](const std::vector<int>& group, const char* one, const char* many) {
    if (group.empty()) return;
    std::string_view form = group.size() == 1 ? one : many;
    if (call_->number == 0 && form.ends_with("{}")) form = form.substr(0, form.rfind(';'));  // there is no last call
    text += (text.empty() ? "" : "; ") + fmt::format(fmt::runtime(form), world_.name(group), seconds(after), previous);
    ranks.insert(ranks.end(), group.begin(), group.end());
  };
  blame(late, "{} has not arrived after {}; its last call was {}",
        "{} have not arrived after {}; their last call was {}");
  blame(silent, "{} does not answer after {}, so is stopped or cut off; its last known call was {}",
        "{} do not answer after {}, so are stopped or cut off; their last known call was {}");
  if (ranks.empty())
    blame(busy, "{} has arrived, but is still busy after {}", "{} have arrived, but are still busy after {}");
  if (ranks.empty()) {
    blame(parts_.transport->awaited(),
          "all ranks have arrived, but the data of {} has not after {}; check the network and UCX_NET_DEVICES",
          "all ranks have arrived, but the data of {} has not after {}; check the network and UCX_NET_DEVICES");
  }
  std::ranges::sort(ranks);
  return Error(Errc::timeout, text, ranks);
}

}  // namespace dictcomm::detail
