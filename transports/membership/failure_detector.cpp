#include "transports/membership/failure_detector.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace dictcomm::detail {

using namespace std::chrono_literals;
using control::Loss;
using control::Message;
using control::Notice;
using control::Status;
using control::View;

namespace {

constexpr auto kQueryPause = 200ms;    // one query serves all ranks that ask at about the same time
constexpr auto kLongestRollCall = 1s;  // a stopped rank never answers
constexpr auto kWatchDial = 100ms;
constexpr auto kLongestTelling = 200ms;
constexpr std::size_t kMostFatesShown = 8;

Error error_of(const Notice& notice) { return {notice.code, notice.reason, notice.ranks}; }

}  // namespace

FailureDetector::FailureDetector(int rank, RankNames names, Timeout heartbeat_timeout, TimeSource& clock,
                                 std::mutex& mutex)
    : Membership(rank, names.size(), heartbeat_timeout, clock, mutex),
      names_(std::move(names)),
      used_(&views_.try_emplace(0, 0, rank, roll().members()).first->second) {}

std::string FailureDetector::name_of(int member, const View& view) const {
  return names_.as(member, control::rank_of(member, view.members));
}

std::vector<int> FailureDetector::ranks_of(const std::vector<int>& members) const {
  std::vector<int> ranks;
  ranks.reserve(members.size());
  for (const int member : members) ranks.push_back(control::rank_of(member, used_->members));
  return ranks;
}

// Why a call fails.

Error FailureDetector::failure() {
  Lock held = lock();
  // A notice that came after a death was not kept.
  for (const Notice& notice : used_->notices) {
    if (notice.completed < entered_) return error_of(notice);
  }
  await_roll_call(held);
  return deaths_.value();
}

std::optional<Error> FailureDetector::reason_for_leaving() const {
  const Lock held = lock();
  for (const Notice& notice : used_->notices) {
    if (notice.code != Errc::peer_failed) return error_of(notice);
  }
  return std::nullopt;
}

bool FailureDetector::has_withdrawal() {
  Lock held = lock();
  catch_up(held);
  return used_->withdrawn <= entered_ && has_failure();
}

void FailureDetector::await_roll_call(Lock& lock) {
  if (!first_death_) return;
  const Time give_up_at = *first_death_ + kLongestRollCall;
  while (first_death_ && !deaths_ && now() < give_up_at) wait(lock, give_up_at);
  on_roll_call_end();
}

void FailureDetector::on_loss(const Loss& loss) {
  if (loss.kind == Loss::Kind::silent) {
    has_lost_a_silent_rank_ = true;
    used_->withdrawn = 0;  // it may do so unheard
  }
  if (loss.fails_all_calls()) {
    last_possible_ = 0;
    if (!first_death_) first_death_ = now();
  } else if (const View& view = latest(); view.notices.empty()) {  // it has left from an earlier one
    const Error error = goodbye(loss.id, view);
    spread(Notice{view.epoch, 0, error.code(), error.ranks(), error.what()});
  }
}

void FailureDetector::on_accusation(const std::string& fate) {
  last_possible_ = used_->withdrawn = 0;
  if (deaths_) return;
  const char* const cause = fate.empty() ? "the others had lost touch with it" : "to the others it ";
  deaths_.emplace(Errc::peer_failed, fmt::format("{} has been left out, as {}{}", name_of(id(), *used_), cause, fate),
                  std::vector{used_->rank});
  notify();
}

void FailureDetector::on_roll_call_end() {
  if (!first_death_ || deaths_) return;
  // Once ranks have left of their own accord, one that does not listen need not have died.
  const auto has_left = [](const auto& each) { return each.second.kind == Loss::Kind::left; };
  const bool some_have_left = !used_->notices.empty() || std::ranges::any_of(roll().losses(), has_left);
  std::string text;
  std::vector<int> ranks;
  for (const auto& [member, loss] : roll().losses()) {
    if (!loss.fails_all_calls() && some_have_left) continue;
    if (ranks.size() < kMostFatesShown) {
      text += fmt::format("{}{} {}", ranks.empty() ? "" : "; ", name_of(member, *used_),
                          loss.fate.empty() ? "has died, or its connection was lost" : loss.fate);
    }
    ranks.push_back(control::rank_of(member, used_->members));
  }
  if (ranks.size() > kMostFatesShown) text += "; also lost: " + rank_list(std::span(ranks).subspan(kMostFatesShown));
  deaths_.emplace(Errc::peer_failed, text, ranks);
}

// Giving up.

Error FailureDetector::goodbye(int member, const View& view) const {
  return {Errc::peer_failed,
          name_of(member, view) + " has exited or closed its communicator, without making this call",
          {control::rank_of(member, view.members)}};
}

void FailureDetector::say_goodbye() noexcept {
  Lock held = lock();
  const Error why = goodbye(id(), *used_);
  held.unlock();
  leave(why);
}

Notice FailureDetector::give_notice(Lock& lock, const Error& why) {
  await_roll_call(lock);
  const bool is_clean = entered_ == completed_ && std::string_view(why.what()) == goodbye(id(), *used_).what();
  Notice notice{used_->epoch, completed_ + (is_clean ? 1 : 0), why.code(), why.ranks(), why.what()};
  spread(notice);
  if (entered_ > completed_) spread(control::Withdrawal{used_->epoch, entered_});
  return notice;
}

void FailureDetector::retire(const Error& why) noexcept {
  Lock held = lock();
  if (ending() == Ending::left || has_retired(id())) return;
  give_notice(held, why);
  retired_[id()] = used_->epoch;
  flood(control::Retirement{used_->epoch});
}

bool FailureDetector::has_retired(int neighbour) const {
  const auto found = retired_.find(neighbour);
  return found != retired_.end() && found->second >= used_->epoch;
}

void FailureDetector::announce_leaving(Lock& lock, const Error& why) {
  // After a job's last call, all the neighbours of a rank that is holding it up may have finished and left.
  const bool may_lack_relays = why.code() == Errc::timeout && has_lost_a_rank() && !has_failure();
  const Notice notice = give_notice(lock, why);
  say_farewell();
  if (may_lack_relays) tell_the_blamed(lock, notice);
}

void FailureDetector::tell_the_blamed(Lock& lock, const Notice& notice) {
  const Time give_up_at = now() + kLongestTelling;
  const std::vector<Message> words{notice, control::Withdrawal{notice.epoch, used_->withdrawn}, control::Farewell{}};
  for (const int rank : notice.ranks) {
    if (now() >= give_up_at || rank >= used_->size()) return;
    if (const int peer = used_->members[rank]; peer != id() && !has_link_to(peer))
      leave_word(lock, peer, words, kWatchDial);
  }
}

// Where the others are.

void FailureDetector::ask() {
  const Lock held = lock();
  spread(control::Query{used_->epoch});
}

std::vector<std::optional<Status>> FailureDetector::statuses(Time asked) const {
  const Lock held = lock();
  std::vector<std::optional<Status>> fresh(used_->size());
  for (const auto& [rank, answer] : used_->answers) {
    if (rank != used_->rank && answer.time >= asked) fresh[rank] = answer.status;
  }
  return fresh;
}

bool FailureDetector::watch(int peer) {
  if (has_gone(peer)) return true;
  Lock held = lock();
  if (ending() == Ending::left || has_link_to(used_->members[peer])) return true;
  const Reply reply = dial(held, used_->members[peer], kWatchDial);
  if (reply == Reply::gone) unlistening_.insert(peer);
  return reply != Reply::none;
}

bool FailureDetector::has_gone(int peer) const {
  const Lock held = lock();
  return unlistening_.contains(peer) || is_lost_or_leaving(used_->members[peer]);
}

void FailureDetector::announce(control::Wait wait) {
  const Lock held = lock();
  const auto last = used_->waits.find(used_->rank);
  wait.epoch = used_->epoch;
  wait.rank = used_->rank;
  wait.serial = last != used_->waits.end() ? last->second.serial + 1 : 0;
  spread(wait);
}

std::map<int, control::Wait> FailureDetector::waits() const {
  const Lock held = lock();
  return used_->waits;
}

// Going on.

bool FailureDetector::enter_commit() {
  commit_before_ = used_->commit.load(std::memory_order_relaxed);
  return used_->set_commit(entered_.load(std::memory_order_relaxed));
}

void FailureDetector::on_verdict(const control::Verdict& verdict) {
  latest().committed = verdict.committed;
  views_.try_emplace(roll().epoch(), roll().epoch(), id(), verdict.members);
}

void FailureDetector::throw_if_hopeless() const {
  for (auto view = views_.find(used_->epoch); view != views_.end(); ++view) {
    if (const std::optional<Notice>& timeout = view->second.timeout)
      throw Error(Errc::timeout, "the others have given up: " + timeout->reason);
  }
  if (ending() == Ending::none) return;
  if (ending() != Ending::no_quorum) {
    const char* const what = ending() == Ending::left ? "has left, and cannot come back"
                             : ending() == Ending::left_out
                                 ? "has been left out, and the others have gone on without it"
                                 : "cannot start a thread to agree on the members";
    throw Error(Errc::peer_failed, fmt::format("{} {}", name_of(id(), *used_), what), {used_->rank});
  }
  std::vector<int> unproved;
  for (const auto& [member, loss] : roll().losses()) {
    if (!loss.is_proved) unproved.push_back(member);
  }
  throw Error(Errc::peer_failed,
              "there is no quorum: the ranks that can be reached are no majority, and may have been left out by " +
                  rank_list(ranks_of(unproved)),
              ranks_of(unproved));
}

bool FailureDetector::await_verdict(Lock& lock, Time until, const std::function<bool()>& has_come) {
  for (; !has_come(); wait(lock, until)) {
    throw_if_hopeless();
    if (now() >= until) return false;
    if (!is_calling_roll()) begin_roll_call();
  }
  return true;
}

std::optional<bool> FailureDetector::await_commit(Time until) {
  Lock held = lock();
  // After a job's last commit, so many ranks may have passed it and left that the rest are no quorum.
  const auto is_passed = [this] { return used_->furthest && used_->furthest->completed >= entered_; };
  if (!await_verdict(held, until, [&] { return is_passed() || used_->committed; })) return std::nullopt;
  return is_passed() || used_->committed >= entered_;
}

std::optional<std::vector<int>> FailureDetector::move_on(Time until) {
  Lock held = lock();
  const auto is_ready = [this] { return &latest() != used_ && latest().notices.empty() && !is_calling_roll(); };
  if (!await_verdict(held, until, is_ready)) return std::nullopt;
  throw_if_hopeless();
  std::vector<int> ranks = ranks_of(latest().members);
  // A view in which this rank has completed a call is one that all the members have reached.
  if (completed_ != 0) views_.erase(views_.begin(), views_.find(used_->epoch));
  used_ = &latest();
  entered_ = 2;
  completed_ = 0;
  waiting_ = false;
  last_possible_ = UINT64_MAX;
  first_death_.reset();
  deaths_.reset();
  unlistening_.clear();
  return ranks;
}

void FailureDetector::offer(Bytes address) {
  const Lock held = lock();
  spread(control::Address{used_->epoch, used_->rank, std::move(address)});
}

std::optional<std::vector<Bytes>> FailureDetector::await_addresses(Time until) {
  Lock held = lock();
  if (!has_failure()) mend_links(held);
  const auto has_all = [this] { return std::ssize(used_->addresses) == used_->size(); };
  while (!has_all() && !has_failure() && now() < until) wait(held, until);
  if (!has_all()) return std::nullopt;
  std::vector<Bytes> addresses;
  addresses.reserve(used_->addresses.size());
  for (const auto& [rank, address] : used_->addresses) addresses.push_back(address.bytes);
  return addresses;
}

// Passing news on.

void FailureDetector::hear_of_calls(int neighbour, const Message& message) {
  const auto take = [&]<class News>(const News& news) {
    if constexpr (std::same_as<News, control::Retirement>) {
      retired_[neighbour] = news.epoch;
    } else if constexpr (requires { news.epoch; } && !std::same_as<News, control::Roll> &&
                         !std::same_as<News, control::Verdict>) {
      if (views_.contains(news.epoch)) spread(news);
    }
  };
  std::visit(take, message);
}

void FailureDetector::add_news_of_calls(int neighbour, std::vector<Message>& messages) const {
  for (const auto& [epoch, view] : views_) {
    messages.insert(messages.end(), view.notices.begin(), view.notices.end());
    if (view.timeout) messages.emplace_back(*view.timeout);
    if (view.furthest) messages.emplace_back(*view.furthest);
    for (const auto& [rank, wait] : view.waits) messages.emplace_back(wait);
  }
  const View& last = views_.rbegin()->second;
  for (const auto& [rank, address] : last.addresses) {
    if (last.passes_on(address, neighbour)) messages.emplace_back(address);
  }
  if (retired_.contains(id())) messages.emplace_back(control::Retirement{retired_.at(id())});
}

template <class News>
void FailureDetector::spread(const News& news) {
  if (!views_.at(news.epoch).add(news)) return;
  if (std::same_as<News, control::Wait>) ++waits_heard_;
  flood(news);
}

void FailureDetector::spread(const Notice& notice) {
  View& view = views_.at(notice.epoch);
  const bool is_first_timeout = notice.code == Errc::timeout && !view.timeout;
  const bool allows_less = notice.completed < (&view == used_ ? last_possible_.load() : view.last_possible());
  const bool is_furthest = !view.furthest || notice.completed > view.furthest->completed;
  if (!is_first_timeout && !allows_less && !is_furthest) return;
  if (is_furthest) view.furthest = notice;
  if (is_first_timeout) view.timeout = notice;
  if (allows_less) view.notices.push_back(notice);
  if (allows_less && &view == used_) last_possible_ = notice.completed;
  flood(notice);
  notify();
}

void FailureDetector::spread(const control::Query& query) {
  View& view = views_.at(query.epoch);
  if (now() - view.queried < kQueryPause) return;
  view.queried = now();
  flood(query);
  const auto last = view.answers.find(view.rank);
  const std::uint64_t serial = last != view.answers.end() ? last->second.status.serial + 1 : 0;
  const bool is_used = &view == used_;
  spread(Status{view.epoch, view.rank, serial, is_used ? entered_ / 2 : 0, is_used && waiting_});
}

void FailureDetector::spread(const Status& status) {
  if (views_.at(status.epoch).add(status, now())) flood(status);
}

void FailureDetector::spread(const control::Address& address) {
  View& view = views_.at(address.epoch);
  if (!view.add(address)) return;
  send(address, [&](int peer) { return roll().is_present(peer) && view.passes_on(address, peer); });
  notify();
}

}  // namespace dictcomm::detail
