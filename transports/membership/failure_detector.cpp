#include "transports/membership/failure_detector.hpp"

#include <fmt/format.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <system_error>

namespace dictcomm::detail {

using namespace std::chrono_literals;
using control::Message;
using control::Notice;
using control::Status;

namespace {

constexpr auto kHelloLimit = 30s;
constexpr std::size_t kMostStrangers = 64;
constexpr auto kLinger = 250ms;      // closing a TCP socket that has unread bytes can destroy those in flight
constexpr auto kQueryPause = 200ms;  // one query serves all ranks that ask at about the same time
constexpr auto kDialPause = 300ms;
constexpr std::chrono::milliseconds kLongestDial = 8s;
// A rank answers the roll call this long after the first death, so that one that is killed a moment later does not.
constexpr auto kSameMoment = 40ms;
constexpr auto kLongestRollCall = 1s;  // a stopped rank never answers
constexpr auto kRollCallDial = 300ms;

}  // namespace

/// All the watches of this process, and the one lock that they share: they are idle nearly always, and a fork must
/// find them all at rest.
struct FailureDetectors {
  static FailureDetectors& get() {
    static FailureDetectors* const watches = [] {
      pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); }, [] { get().forget_in_child(); });
      std::atexit([] { get().say_goodbye(); });
      return new FailureDetectors;
    }();
    return *watches;
  }

  /// A child that kept its copies of the sockets would hide its parent's death.
  void forget_in_child() {
    for (FailureDetector* detector : std::exchange(all, {})) {
      detector->neighbours_.clear();
      detector->listener_.sockets().clear();
    }
    mutex.unlock();
  }

  void say_goodbye() {
    std::unique_lock lock(mutex);
    const std::vector<FailureDetector*> left = all;
    for (FailureDetector* detector : left) detector->is_exiting_ = true;
    lock.unlock();
    for (FailureDetector* detector : left) {
      detector->say_goodbye();
      detector->is_exiting_ = false;
    }
  }

  std::mutex mutex;
  std::vector<FailureDetector*> all;
};

FailureDetector::FailureDetector(Bootstrap& bootstrap, const std::vector<int>& hosts, std::vector<std::string> names,
                                 Clock::time_point deadline)
    : rank_(bootstrap.rank()),
      names_(std::move(names)),
      hosts_(hosts),
      listener_(std::ranges::count(hosts, hosts[0]) == std::ssize(hosts)),
      wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      answers_(hosts.size()),
      roll_(rank_, bootstrap.size()) {
  if (!wakeup_) throw std::system_error(errno, std::generic_category(), "eventfd");
  contacts_ = bootstrap.all_gather(write_contact(listener_.contact(bootstrap.local_address())));
  {
    const std::lock_guard lock(FailureDetectors::get().mutex);
    const SignalsBlocked blocked;
    thread_ = std::thread([this] { serve(); });
    FailureDetectors::get().all.push_back(this);
  }
  try {
    link_up(bootstrap, deadline);
  } catch (const Error& error) {
    leave(error);
    throw;
  } catch (const std::exception& error) {
    leave(Error(Errc::peer_failed, fmt::format("{} failed: {}", names_[rank_], error.what()), {rank_}));
    throw;
  }
}

FailureDetector::~FailureDetector() {
  say_goodbye();
  while (is_exiting_) std::this_thread::sleep_for(1ms);  // as long as each watch takes to leave
}

void FailureDetector::link_up(Bootstrap& bootstrap, Clock::time_point deadline) {
  std::optional<Error> gone;
  try {
    for (int step = 1; step < bootstrap.size(); step *= 2) link_to((rank_ + step) % bootstrap.size(), deadline);
  } catch (const Error& error) {
    if (error.code() == Errc::bootstrap || has_failure()) throw;
    gone = error;
  }
  // A peer that is gone may only have left because of another. Until all links stand, the bootstrap alone knows.
  try {
    bootstrap.all_gather(Bytes(1));
  } catch (const Error&) {
    if (!has_failure()) throw;
    throw failure();
  }
  if (gone) throw Error(*gone);
  const std::lock_guard lock(FailureDetectors::get().mutex);
  is_linked_ = true;
}

control::Dialled FailureDetector::dial(int peer, std::chrono::milliseconds patience) const {
  return control::dial(control::read_contact(contacts_[peer]), hosts_[peer] == hosts_[rank_], rank_,
                       static_cast<int>(names_.size()), patience);
}

void FailureDetector::adopt(int peer, control::Dialled dialled) {
  Neighbour& neighbour = neighbours_.emplace_back(Neighbour{std::move(*dialled.link), peer});
  open(neighbour);
  if (!std::ranges::all_of(dialled.received, [&](const Message& message) { return handle(neighbour, message); }))
    neighbours_.pop_back();
  wake();
}

void FailureDetector::link_to(int peer, Clock::time_point deadline) {
  const bool same_host = hosts_[peer] == hosts_[rank_];
  for (std::chrono::milliseconds patience = 1s;; patience = std::min(2 * patience, kLongestDial)) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    const Clock::time_point start = Clock::now();
    control::Dialled dialled = dial(peer, std::clamp(left, 100ms, patience));
    if (dialled.link) {
      const std::lock_guard lock(FailureDetectors::get().mutex);
      return adopt(peer, std::move(dialled));
    }
    if (!dialled.is_gone) std::this_thread::sleep_until(start + kDialPause);
    if (has_failure()) throw failure();
    if (dialled.is_gone)
      throw Error(Errc::peer_failed,
                  fmt::format("{} has gone, or cannot be reached; tried {}", names_[peer], dialled.tried), {peer});
    // The peer was listening before it gave its addresses, so an address that stays dead for this long leads nowhere.
    if (Clock::now() >= deadline || (!same_host && patience == kLongestDial)) {
      throw Error(Errc::bootstrap,
                  fmt::format("{} cannot reach {}; it tried {}", names_[rank_], names_[peer], dialled.tried), {peer});
    }
  }
}

Error FailureDetector::failure() const {
  std::unique_lock lock(FailureDetectors::get().mutex);
  // A notice that came after a death was not kept.
  const auto notice = std::ranges::find_if(notices_, [this](const Notice& each) { return each.completed < entered_; });
  if (notice != notices_.end()) return {notice->code, notice->reason, notice->ranks};
  await_roll_call(lock);
  return roll_.failure(names_);
}

void FailureDetector::await_roll_call(std::unique_lock<std::mutex>& lock) const {
  if (roll_.deaths().empty()) return;
  roll_has_moved_.wait_until(lock, first_death_ + kLongestRollCall, [this] { return roll_.is_complete(); });
}

void FailureDetector::call_roll() {
  std::unique_lock lock(FailureDetectors::get().mutex);
  const Clock::time_point answer_at = first_death_ + kSameMoment;
  const Clock::time_point give_up_at = first_death_ + kLongestRollCall;
  while (!roll_.is_complete() && Clock::now() < give_up_at) {
    // This rank answers only once it has that link. So nobody has left yet, and a rank that does not listen is dead.
    const std::optional<int> next = roll_.successor();
    if (next &&
        std::ranges::none_of(neighbours_, [&](const auto& each) { return each.is_open && each.rank == next; })) {
      lock.unlock();
      control::Dialled dialled = dial(*next, kRollCallDial);
      lock.lock();
      if (dialled.link) {
        adopt(*next, std::move(dialled));
      } else if (!dialled.is_gone) {
        roll_has_moved_.wait_for(lock, kSameMoment);
      } else if (!roll_.is_complete()) {
        spread(control::Death{*next, ""});
      }
      continue;
    }
    const bool may_answer = Clock::now() >= answer_at;
    if (const auto roll = may_answer ? roll_.advance() : std::nullopt) flood(*roll);
    if (!roll_.is_complete()) roll_has_moved_.wait_until(lock, may_answer ? give_up_at : answer_at);
  }
  roll_has_moved_.notify_all();
  end_roll_call();
}

void FailureDetector::end_roll_call() {
  if (roll_.is_complete()) return;
  roll_.finish();
  flood(control::Roll{roll_.count()});
  roll_has_moved_.notify_all();
}

bool FailureDetector::has_withdrawal() const {
  // After a stop, the caller may run before the thread that reads the news does.
  const Clock::time_point until = Clock::now() + kLinger;
  for (std::vector<pollfd> news;; std::this_thread::sleep_for(50us)) {
    const std::lock_guard lock(FailureDetectors::get().mutex);
    news.clear();
    for (const Neighbour& neighbour : neighbours_) news.push_back({neighbour.link.interest().fd, POLLIN, 0});
    if (poll(news.data(), news.size(), 0) == 0 || Clock::now() > until) return withdrawn_ <= entered_ && has_failure();
  }
}

void FailureDetector::say_goodbye() noexcept {
  leave(Error(Errc::peer_failed, names_[rank_] + " has exited or closed its communicator, without making this call",
              {rank_}));
}

void FailureDetector::leave(const Error& why) noexcept {
  std::call_once(has_left_, [&] { hang_up(why); });
}

void FailureDetector::hang_up(const Error& why) noexcept {
  {
    std::unique_lock lock(FailureDetectors::get().mutex);
    await_roll_call(lock);
    spread(Notice{completed_, why.code(), why.ranks(), why.what()});
    if (entered_ > completed_) spread(control::Withdrawal{entered_});
    flood(control::Farewell{});
    leaving_by_ = Clock::now() + kLinger;
    wake();
  }
  thread_.join();
  if (roll_thread_.joinable()) roll_thread_.join();
  const std::lock_guard lock(FailureDetectors::get().mutex);
  std::erase(FailureDetectors::get().all, this);
  neighbours_.clear();
  listener_.sockets().clear();
}

void FailureDetector::ask() {
  const std::lock_guard lock(FailureDetectors::get().mutex);
  spread_query();
  wake();
}

std::vector<std::optional<Status>> FailureDetector::statuses(Clock::time_point asked) const {
  const std::lock_guard lock(FailureDetectors::get().mutex);
  std::vector<std::optional<Status>> fresh;
  fresh.reserve(answers_.size());
  for (const Answer& answer : answers_) fresh.push_back(answer.time >= asked ? answer.status : std::nullopt);
  fresh[rank_].reset();
  return fresh;
}

void FailureDetector::serve() {
  std::unique_lock lock(FailureDetectors::get().mutex);
  while (!leaving_by_ || (Clock::now() < *leaving_by_ && !neighbours_.empty())) {
    std::vector<pollfd> interests{{wakeup_.get(), POLLIN, 0}};
    for (const Neighbour& neighbour : neighbours_) interests.push_back(neighbour.link.interest());
    const std::size_t polled = neighbours_.size();
    for (const Socket& socket : listener_.sockets()) interests.push_back(socket.interest());
    const Clock::time_point until = leaving_by_.value_or(Clock::now() + kHelloLimit);
    lock.unlock();
    try {
      poll_until(interests, until);
    } catch (const std::system_error&) {
      std::this_thread::sleep_for(10ms);  // out of memory for now
    }
    lock.lock();

    eventfd_t ignored = 0;
    eventfd_read(wakeup_.get(), &ignored);
    // Other threads only append, so the first `polled` are those that were polled. Ends come last: a notice that is
    // waiting on another link may be the cause of one.
    std::vector<std::list<Neighbour>::iterator> ended;
    auto neighbour = neighbours_.begin();
    for (std::size_t i = 1; i <= polled; ++i, ++neighbour) {
      const bool is_silent = !neighbour->is_open && Clock::now() - neighbour->since > kHelloLimit;
      if (is_silent || (interests[i].revents != 0 && !read(*neighbour))) ended.push_back(neighbour);
    }
    for (const auto gone : ended) {
      const bool has_died = gone->is_open;
      const std::string fate = has_died ? gone->link.process().fate() : "";
      const int rank = gone->rank;
      neighbours_.erase(gone);
      if (has_died) spread(control::Death{rank, fate});
    }
    accept_links();
  }
}

void FailureDetector::accept_links() {
  try {
    for (const Socket& listening : listener_.sockets()) {
      Socket socket = listening.accept();
      if (!socket || socket.peer_is_another_user()) continue;
      const auto is_stranger = [](const Neighbour& neighbour) { return neighbour.rank < 0; };
      if (std::ranges::count_if(neighbours_, is_stranger) == kMostStrangers)
        neighbours_.erase(std::ranges::find_if(neighbours_, is_stranger));
      neighbours_.push_back({control::Link(std::move(socket))});
    }
  } catch (const std::system_error& error) {
    listener_.sockets().clear();
    if (is_linked_) return;  // the job needs no more links unless ranks die
    spread(Notice{
        0, Errc::bootstrap, {rank_}, fmt::format("{} cannot accept a connection: {}", names_[rank_], error.what())});
  }
}

/// False if the link is to be closed.
bool FailureDetector::read(Neighbour& neighbour) {
  std::vector<Message> messages;
  const bool is_connected = neighbour.link.exchange(messages, static_cast<int>(names_.size()));
  return std::ranges::all_of(messages, [&](const Message& message) { return handle(neighbour, message); }) &&
         is_connected;
}

bool FailureDetector::handle(Neighbour& neighbour, const Message& message) {
  if (neighbour.rank < 0) {
    const auto* hello = std::get_if<control::Hello>(&message);
    if (hello == nullptr || hello->secret != listener_.secret()) return false;
    neighbour.rank = hello->from;
    neighbour.link.send(control::Welcome{});
  } else if (!neighbour.is_open) {
    if (!std::holds_alternative<control::Welcome>(message)) return false;
    open(neighbour);
  } else if (const auto* notice = std::get_if<Notice>(&message)) {
    spread(*notice);
  } else if (const auto* death = std::get_if<control::Death>(&message)) {
    spread(*death);
  } else if (const auto* roll = std::get_if<control::Roll>(&message)) {
    roll_.hear(neighbour.rank, *roll);
    if (roll->count == std::ssize(names_)) end_roll_call();
    roll_has_moved_.notify_all();
  } else if (const auto* status = std::get_if<Status>(&message)) {
    spread(*status);
  } else if (const auto* withdrawal = std::get_if<control::Withdrawal>(&message)) {
    spread(*withdrawal);
  } else if (std::holds_alternative<control::Query>(message)) {
    spread_query();
  } else if (std::holds_alternative<control::Farewell>(message)) {
    if (!roll_.deaths().empty()) end_roll_call();  // it left before it had heard, and will never answer
    return neighbour.is_open = false;
  }
  return true;
}

void FailureDetector::open(Neighbour& neighbour) {
  neighbour.is_open = true;
  for (const Notice& notice : notices_) neighbour.link.send(notice);
  for (const auto& [rank, fate] : roll_.deaths()) neighbour.link.send(control::Death{rank, fate});
  if (roll_.count() != 0) neighbour.link.send(control::Roll{roll_.count()});
  if (leaving_by_) neighbour.link.send(control::Farewell{});
}

void FailureDetector::spread(const Notice& notice) {
  if (notice.completed >= last_possible_) return;
  notices_.push_back(notice);
  last_possible_ = notice.completed;
  flood(notice);
}

void FailureDetector::spread(const control::Death& death) {
  const bool is_first = roll_.deaths().empty();
  if (!roll_.add(death)) return;
  flood(death);
  roll_has_moved_.notify_all();
  if (!is_first) return;
  first_death_ = Clock::now();
  // Once ranks may have left of their own accord, a roll call could not tell them from the dead.
  const bool may_have_left = last_possible_.exchange(0) != UINT64_MAX || !is_linked_;
  if (may_have_left) return end_roll_call();
  try {
    roll_thread_ = std::thread([this] { call_roll(); });
  } catch (const std::system_error&) {
    end_roll_call();
  }
}

void FailureDetector::spread(const Status& status) {
  Answer& answer = answers_[status.rank];
  if (answer.status && answer.status->serial >= status.serial) return;
  answer = {status, Clock::now()};
  flood(status);
}

void FailureDetector::spread(const control::Withdrawal& withdrawal) {
  if (withdrawal.call >= withdrawn_) return;
  withdrawn_ = withdrawal.call;
  flood(withdrawal);
}

void FailureDetector::spread_query() {
  if (Clock::now() - queried_ < kQueryPause) return;
  queried_ = Clock::now();
  flood(control::Query{});
  const std::optional<Status>& last = answers_[rank_].status;
  spread(Status{rank_, last ? last->serial + 1 : 0, entered_, waiting_});
}

void FailureDetector::flood(const Message& message) {
  if (leaving_by_) return;
  for (Neighbour& neighbour : neighbours_) {
    if (neighbour.is_open) neighbour.link.send(message);
  }
}

void FailureDetector::wake() const { eventfd_write(wakeup_.get(), 1); }

}  // namespace dictcomm::detail
