#include "transports/membership/membership.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace dictcomm::detail {

using namespace std::chrono_literals;
using control::Loss;
using control::Message;
using control::Verdict;

namespace {

// A rank answers this long after the first death, so that one that is killed a moment later does not.
constexpr auto kSameMoment = 20ms;
constexpr auto kDial = 300ms;
constexpr auto kLongestSleep = 1h;

std::vector<int> all_ids(int size) {
  std::vector<int> ids(size);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

std::vector<Loss> list_of(const std::map<int, Loss>& by_id) {
  std::vector<Loss> losses;
  losses.reserve(by_id.size());
  for (const auto& [id, loss] : by_id) losses.push_back(loss);
  return losses;
}

bool everyone(int /*id*/) { return true; }

}  // namespace

Membership::Membership(int id, int size, Timeout heartbeat_timeout, TimeSource& clock, std::mutex& mutex)
    : id_(id), heartbeat_timeout_(heartbeat_timeout), clock_(clock), mutex_(mutex), roll_(0, id, all_ids(size)) {}

std::vector<int> Membership::first_links() const {
  const std::vector<int>& members = roll_.members();
  const std::size_t rank = control::rank_of(id_, members);
  std::vector<int> peers;
  for (std::size_t step = 1; step < members.size(); step *= 2) peers.push_back(members[(rank + step) % members.size()]);
  return peers;
}

void Membership::set_linked() {
  is_linked_ = true;
  if (heartbeat_timeout_) heartbeat_.emplace(id_, std::ssize(roll_.members()), *heartbeat_timeout_, now());
}

/// A member that does not listen is lost.
Membership::Reply Membership::reach(Lock& lock, int peer) {
  const Reply reply = dial(lock, peer, kDial);
  if (reply == Reply::gone) spread({witness(peer, Loss::Kind::missing)});
  return reply;
}

void Membership::mend_links(Lock& lock) {
  for (const int peer : first_links()) {
    if (is_lost_or_leaving(peer) || has_link_to(peer)) continue;
    if (reach(lock, peer) != Reply::linked) return;
  }
  if (is_calling_roll_) return;  // which may need any link
  // The ring stays whole, for ranks that have not come this far: the last roll call has linked each to its successor.
  const std::vector<int>& members = roll_.members();
  const Choice is_spare = [&, rank = control::rank_of(id_, members)](int peer) {
    const auto apart = static_cast<std::size_t>(std::abs(control::rank_of(peer, members) - rank));
    return roll_.is_present(peer) && !std::has_single_bit(apart) && !std::has_single_bit(members.size() - apart);
  };
  send(control::Unlink{}, is_spare);
  hang_up(is_spare, false);
}

bool Membership::hear(int neighbour, const Message& message) {
  const auto* verdict = std::get_if<Verdict>(&message);
  const bool is_farewell = std::holds_alternative<control::Farewell>(message);
  if (is_farewell || std::holds_alternative<control::Unlink>(message)) {
    if (is_farewell) note_leaver(neighbour);
    notify();
    return false;
  }
  if (is_out()) return true;
  if (verdict != nullptr && !std::ranges::binary_search(verdict->members, id_)) {
    on_accusation("");
    end(Ending::left_out);
  } else if (!roll_.is_present(neighbour)) {
    // It is not listened to.
  } else if (verdict != nullptr) {
    if (verdict->epoch == roll_.epoch() && std::ranges::includes(roll_.members(), verdict->members)) adopt(*verdict);
  } else if (const auto* loss = std::get_if<Loss>(&message)) {
    is_accused_ |= loss->id == id_;
    loss->id == id_ ? on_accusation(loss->fate) : spread({*loss});
  } else if (const auto* answer = std::get_if<control::Roll>(&message)) {
    if (answer->epoch != roll_.epoch()) return true;
    begin_roll_call();
    roll_.hear(neighbour, *answer);
    notify();
  } else if (const auto* beats = std::get_if<control::Beats>(&message)) {
    if (heartbeat_) heartbeat_->hear(*beats, now());
  } else {
    hear_of_calls(neighbour, message);
  }
  return true;
}

void Membership::lose_link(int neighbour, const std::string& fate) {
  has_retired(neighbour) ? note_leaver(neighbour) : spread({witness(neighbour, Loss::Kind::died, fate)});
}

std::vector<Message> Membership::news(int neighbour) const {
  std::vector<Message> messages;
  if (verdict_) messages.emplace_back(*verdict_);  // no member is further behind, as each has answered the one before
  if (roll_.is_present(neighbour)) {
    add_news_of_calls(neighbour, messages);
    for (const auto& [id, loss] : roll_.losses()) messages.emplace_back(loss);
    if (const auto answer = roll_.answer()) messages.emplace_back(*answer);
  } else if (roll_.losses().contains(neighbour)) {
    messages.emplace_back(roll_.losses().at(neighbour));
  }
  if (ending_ == Ending::left) messages.emplace_back(control::Farewell{});
  return messages;
}

Time Membership::beat() {
  if (!heartbeat_ || is_out()) return now() + kLongestSleep;
  if (now() < heartbeat_->due()) return heartbeat_->due();
  flood(heartbeat_->beat(now()));
  if (!leavers_.empty()) begin_roll_call();  // before the others take them for silent
  std::vector<Loss> silent;
  for (const int peer : roll_.members()) {
    if (!heartbeat_->is_silent(peer) || is_lost_or_leaving(peer)) continue;
    const std::chrono::duration<double> timeout = *heartbeat_timeout_;
    silent.push_back({peer, Loss::Kind::silent, false,
                      fmt::format("has been silent for {:g} s, so is stopped or cut off", timeout.count())});
  }
  spread(std::move(silent));
  return heartbeat_->due();
}

void Membership::flood(const Message& message) {
  if (!is_out()) send(message, [this](int peer) { return roll_.is_present(peer); });
}

void Membership::say_farewell() {
  send(control::Farewell{}, everyone);
  ending_ = Ending::left;
  notify();
}

Loss Membership::witness(int peer, Loss::Kind kind, const std::string& fate) const {
  return {peer, kind, !is_accused_ && (!heartbeat_ || heartbeat_->vouches_for(peer, now())), fate};
}

/// Ranks leave at the end of every job, so that starts no roll call.
void Membership::note_leaver(int peer) {
  if (is_out() || !roll_.is_present(peer)) return;
  const Loss& loss = leavers_.emplace(peer, witness(peer, Loss::Kind::left)).first->second;
  is_calling_roll_ ? spread({loss}) : on_loss(loss);
}

void Membership::spread(std::vector<Loss> losses) {
  // Neighbours hang up on a rank that has left, and one that dials it late must not hear that they died.
  if (is_out()) return;
  const bool had_death = std::ranges::any_of(roll_.losses(), [](auto& each) { return each.second.fails_all_calls(); });
  // All are added first, so that ranks that are lost together do not hear of each other.
  std::erase_if(losses, [this](const Loss& loss) { return !roll_.add(loss); });
  for (const Loss& loss : losses) {
    on_loss(loss);
    send(loss, [&](int peer) { return roll_.is_present(peer) || peer == loss.id; });
    if (loss.fails_all_calls() && !had_death) answer_at_ = now() + kSameMoment;
  }
  if (!losses.empty()) begin_roll_call();
}

void Membership::begin_roll_call() {
  notify();
  // Until all links stand, a rank that does not listen may have given up on connecting.
  if (is_linked_ && !has_caller_) has_caller_ = start_calling_rolls();
  if (!has_caller_) return end(Ending::no_roll_call);
  if (std::exchange(is_calling_roll_, true)) return;
  spread(list_of(leavers_));
}

void Membership::call_roll() {
  Lock held = lock();
  while (!is_out()) {
    const std::optional<int> next = is_calling_roll_ ? roll_.successor() : std::nullopt;
    if (next && !has_link_to(*next)) {  // this rank answers only once it has that link
      if (reach(held, *next) == Reply::none) wait(held, now() + kSameMoment);
    } else if (is_calling_roll_ && now() < answer_at_) {
      wait(held, answer_at_);
    } else if (is_calling_roll_ && roll_.advance(seal())) {
      answer_roll_call();
    } else {
      wait(held, now() + kLongestSleep);
    }
  }
}

void Membership::answer_roll_call() {
  const control::Roll answer = roll_.answer().value();
  if (roll_.is_complete() && roll_.has_quorum()) return adopt({roll_.epoch(), answer.committed, roll_.present()});
  flood(answer);
  if (roll_.is_complete()) end(Ending::no_quorum);
}

void Membership::adopt(const Verdict& verdict) {
  on_roll_call_end();
  const auto is_member = [&verdict](int peer) { return std::ranges::binary_search(verdict.members, peer); };
  // A member that this rank has lost since must not take the verdict from it.
  send(verdict, [&](int peer) { return roll_.is_present(peer) || !is_member(peer); });
  hang_up(std::not_fn(is_member), true);
  const control::RollCall last = std::exchange(roll_, {verdict.epoch + 1, id_, verdict.members});
  verdict_ = verdict;
  is_calling_roll_ = is_accused_ = false;
  leavers_.clear();  // they are among the losses
  on_verdict(verdict);
  notify();
  spread(list_of(last.losses()));  // those that the verdict does not have
}

void Membership::end(Ending ending) {
  if (!is_out()) ending_ = ending;
  on_roll_call_end();
  notify();
}

}  // namespace dictcomm::detail
