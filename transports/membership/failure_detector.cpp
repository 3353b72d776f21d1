#include "transports/membership/failure_detector.hpp"

#include <algorithm>

namespace dictcomm::detail {

using namespace std::chrono_literals;
using control::Message;
using control::Notice;
using control::Status;

namespace {

constexpr auto kQueryPause = 200ms;  // one query serves all ranks that ask at about the same time
// A rank answers the roll call this long after the first death, so that one that is killed a moment later does not.
constexpr auto kSameMoment = 40ms;
constexpr auto kLongestRollCall = 1s;  // a stopped rank never answers
constexpr auto kRollCallDial = 300ms;
constexpr auto kWatchDial = 100ms;
constexpr auto kLongestTelling = 200ms;

}  // namespace

FailureDetector::FailureDetector(int rank, RankNames names, TimeSource& clock, std::mutex& mutex)
    : rank_(rank), names_(std::move(names)), clock_(clock), mutex_(mutex), roll_(rank, names_.size()) {}

std::vector<int> FailureDetector::first_links() const {
  std::vector<int> peers;
  for (int step = 1; step < names_.size(); step *= 2) peers.push_back((rank_ + step) % names_.size());
  return peers;
}

Error FailureDetector::failure() {
  Lock held = lock();
  // A notice that came after a death was not kept.
  const auto notice = std::ranges::find_if(notices_, [this](const Notice& each) { return each.completed < entered_; });
  if (notice != notices_.end()) return {notice->code, notice->reason, notice->ranks};
  await_roll_call(held);
  return roll_.failure(names_);
}

std::optional<Error> FailureDetector::reason_for_leaving() const {
  const Lock held = lock();
  for (const Notice& notice : notices_) {
    if (notice.code != Errc::peer_failed) return Error(notice.code, notice.reason, notice.ranks);
  }
  return std::nullopt;
}

bool FailureDetector::has_withdrawal() {
  Lock held = lock();
  catch_up(held);
  return withdrawn_ <= entered_ && has_failure();
}

Error FailureDetector::goodbye() const {
  return {
      Errc::peer_failed, names_({rank_}) + " has exited or closed its communicator, without making this call", {rank_}};
}

void FailureDetector::say_goodbye() noexcept { leave(goodbye()); }

void FailureDetector::announce_leaving(Lock& lock, const Error& why) {
  await_roll_call(lock);
  const bool is_clean = entered_ == completed_ && std::string_view(why.what()) == goodbye().what();
  const Notice notice{completed_ + (is_clean ? 1 : 0), why.code(), why.ranks(), why.what()};
  // After a job's last call, all the neighbours of a rank that is holding it up may have finished and left.
  const bool may_lack_relays = why.code() == Errc::timeout && has_lost_a_rank() && !has_failure();
  spread(notice);
  if (entered_ > completed_) spread(control::Withdrawal{entered_});
  flood(control::Farewell{});
  has_left_ = true;
  if (may_lack_relays) tell_the_blamed(lock, notice);
}

void FailureDetector::tell_the_blamed(Lock& lock, const Notice& notice) {
  const Time give_up_at = clock_.now() + kLongestTelling;
  for (const int peer : notice.ranks) {
    if (clock_.now() >= give_up_at) return;
    if (peer != rank_ && !has_link_to(peer))
      leave_word(lock, peer, {notice, control::Withdrawal{withdrawn_}, control::Farewell{}}, kWatchDial);
  }
}

void FailureDetector::ask() {
  const Lock held = lock();
  spread_query();
}

std::vector<std::optional<Status>> FailureDetector::statuses(Time asked) const {
  const Lock held = lock();
  std::vector<std::optional<Status>> fresh(names_.size());
  for (const auto& [rank, answer] : answers_) {
    if (rank != rank_ && answer.time >= asked) fresh[rank] = answer.status;
  }
  return fresh;
}

bool FailureDetector::watch(int peer) {
  Lock held = lock();
  if (has_left_ || has_link_to(peer) || gone_.contains(peer)) return true;
  const Reply reply = dial(held, peer, kWatchDial);
  if (reply == Reply::gone) gone_.insert(peer);
  return reply != Reply::none;
}

bool FailureDetector::has_gone(int peer) const {
  const Lock held = lock();
  return gone_.contains(peer);
}

void FailureDetector::announce(control::Wait wait) {
  const Lock held = lock();
  const auto last = waits_.find(rank_);
  wait.rank = rank_;
  wait.serial = last != waits_.end() ? last->second.serial + 1 : 0;
  spread(wait);
}

std::map<int, control::Wait> FailureDetector::waits() const {
  const Lock held = lock();
  return waits_;
}

void FailureDetector::call_roll() {
  Lock held = lock();
  const Time answer_at = first_death_ + kSameMoment;
  const Time give_up_at = first_death_ + kLongestRollCall;
  while (!roll_.is_complete() && clock_.now() < give_up_at) {
    // This rank answers only once it has that link. So nobody has left yet, and a rank that does not listen is dead.
    if (const std::optional<int> next = roll_.successor(); next && !has_link_to(*next)) {
      const Reply reply = dial(held, *next, kRollCallDial);
      if (reply == Reply::none) wait(held, clock_.now() + kSameMoment);
      if (reply == Reply::gone && !roll_.is_complete()) spread(control::Death{*next, ""});
      continue;
    }
    const bool may_answer = clock_.now() >= answer_at;
    if (const auto roll = may_answer ? roll_.advance() : std::nullopt) flood(*roll);
    if (!roll_.is_complete()) wait(held, may_answer ? give_up_at : answer_at);
  }
  notify();
  end_roll_call();
}

void FailureDetector::await_roll_call(Lock& lock) {
  const Time give_up_at = first_death_ + kLongestRollCall;
  while (!roll_.deaths().empty() && !roll_.is_complete() && clock_.now() < give_up_at) wait(lock, give_up_at);
}

void FailureDetector::end_roll_call() {
  if (roll_.is_complete()) return;
  roll_.finish();
  flood(control::Roll{roll_.count()});
  notify();
}

bool FailureDetector::hear(int neighbour, const Message& message) {
  if (const auto* notice = std::get_if<Notice>(&message)) {
    spread(*notice);
  } else if (const auto* death = std::get_if<control::Death>(&message)) {
    spread(*death);
  } else if (const auto* roll = std::get_if<control::Roll>(&message)) {
    roll_.hear(neighbour, *roll);
    if (roll->count == names_.size()) end_roll_call();
    notify();
  } else if (const auto* status = std::get_if<Status>(&message)) {
    spread(*status);
  } else if (const auto* withdrawal = std::get_if<control::Withdrawal>(&message)) {
    spread(*withdrawal);
  } else if (const auto* wait = std::get_if<control::Wait>(&message)) {
    spread(*wait);
  } else if (std::holds_alternative<control::Query>(message)) {
    spread_query();
  } else if (std::holds_alternative<control::Farewell>(message)) {
    gone_.insert(neighbour);
    if (!roll_.deaths().empty()) end_roll_call();  // it left before it had heard, and will never answer
    return false;
  }
  return true;
}

std::vector<Message> FailureDetector::news() const {
  std::vector<Message> messages(notices_.begin(), notices_.end());
  for (const auto& [rank, fate] : roll_.deaths()) messages.emplace_back(control::Death{rank, fate});
  if (roll_.count() != 0) messages.emplace_back(control::Roll{roll_.count()});
  for (const auto& [rank, wait] : waits_) messages.emplace_back(wait);
  if (has_left_) messages.emplace_back(control::Farewell{});
  return messages;
}

void FailureDetector::spread(const Notice& notice) {
  if (notice.completed >= last_possible_) return;
  notices_.push_back(notice);
  last_possible_ = notice.completed;
  flood(notice);
}

void FailureDetector::spread(const control::Death& death) {
  if (has_left_) return;  // its neighbours hang up on it, and a rank that dials it late must not hear that they died
  const bool is_first = roll_.deaths().empty();
  if (!roll_.add(death)) return;
  flood(death);
  notify();
  if (!is_first) return;
  first_death_ = clock_.now();
  // Once ranks may have left of their own accord, a roll call could not tell them from the dead.
  const bool may_have_left = last_possible_.exchange(0) != UINT64_MAX || !is_linked_;
  if (may_have_left || !start_roll_call()) end_roll_call();
}

void FailureDetector::spread(const Status& status) {
  const auto known = answers_.find(status.rank);
  if (known != answers_.end() && known->second.status.serial >= status.serial) return;
  answers_[status.rank] = {status, clock_.now()};
  flood(status);
}

void FailureDetector::spread(const control::Withdrawal& withdrawal) {
  if (withdrawal.call >= withdrawn_) return;
  withdrawn_ = withdrawal.call;
  flood(withdrawal);
}

void FailureDetector::spread(const control::Wait& wait) {
  const auto known = waits_.find(wait.rank);
  if (known != waits_.end() && known->second.serial >= wait.serial) return;
  waits_[wait.rank] = wait;
  ++waits_heard_;
  flood(wait);
}

void FailureDetector::spread_query() {
  if (clock_.now() - queried_ < kQueryPause) return;
  queried_ = clock_.now();
  flood(control::Query{});
  const auto last = answers_.find(rank_);
  spread(Status{rank_, last != answers_.end() ? last->second.status.serial + 1 : 0, entered_ / 2, waiting_});
}

void FailureDetector::flood(const Message& message) {
  if (!has_left_) send_to_neighbours(message);
}

}  // namespace dictcomm::detail
