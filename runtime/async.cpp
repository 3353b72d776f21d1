#include <algorithm>
#include <future>

#include "base/quarantine.hpp"
#include "runtime/state.hpp"

namespace dictcomm {

template <class T>
struct detail::Pending {
  std::future<std::future<T>> result;  // see outcome_of
  std::function<void(std::string_view)> warn;
  std::shared_ptr<std::atomic<bool>> has_warned_of_failure;
  const unsigned forks = fork_count();

  bool is_forked() const { return forks != fork_count(); }
};

namespace {

using detail::Call, detail::Submission;

/// Runs `work` and returns a ready future, the only owner of its result or exception. If two threads shared an
/// exception, ThreadSanitizer would report a race, because it cannot see libstdc++ count the owners.
template <class T, class Work>
std::future<T> outcome_of(Work work) {
  std::packaged_task<T()> task(std::move(work));
  task();
  return task.get_future();
}

}  // namespace

template <class T>
Future<T>::Future(std::unique_ptr<detail::Pending<T>> pending) : pending_(std::move(pending)) {}

template <class T>
Future<T>::Future(Future&& other) noexcept = default;

template <class T>
Future<T>& Future<T>::operator=(Future&& other) noexcept {
  Future old(std::move(other));
  std::swap(pending_, old.pending_);
  return *this;
}

template <class T>
Future<T>::~Future() {
  if (!pending_) return;
  if (pending_->is_forked()) {
    detail::keep_forever(std::move(pending_));
    return;
  }
  try {
    pending_->result.get().get();
  } catch (const Error& error) {
    // Every call after a fatal error has that same one.
    if (error.recoverable() || !pending_->has_warned_of_failure->exchange(true))
      pending_->warn(std::string("nobody took the result of ") + error.what());
  } catch (...) {
    pending_->warn("an async call whose result nobody took has failed");
  }
}

template <class T>
T Future<T>::get() {
  if (!pending_) throw Error(Errc::invalid_argument, "this future's result has been taken, or it has been moved from");
  if (pending_->is_forked())
    throw Error(Errc::invalid_argument, "this future belongs to the parent of this forked process; use it there");
  return std::exchange(pending_, nullptr)->result.get().get();
}

template <class T>
bool Future<T>::wait_for(std::chrono::milliseconds time) const {
  constexpr std::chrono::milliseconds kLongest = std::chrono::years(100);  // the clock counts nanoseconds in 64 bits
  return !pending_ || pending_->is_forked() ||
         pending_->result.wait_for(std::clamp(time, {}, kLongest)) == std::future_status::ready;
}

template class Future<Reduced>;
template class Future<Contributions>;
template class Future<std::vector<Dict>>;

template <class T, class Job>
Future<T> Communicator::submit(Job job) {
  State& self = own_state();
  self.refuse_if_taking();
  // The job lets go of its inputs before the result is ready, so that no tensor's owner is released after get().
  const auto task = std::make_shared<std::packaged_task<std::future<T>()>>([&self, job = std::move(job)]() mutable {
    Job once = std::move(job);
    return outcome_of<T>([&] { return once(self); });
  });
  auto pending = std::make_unique<detail::Pending<T>>();
  pending->result = task->get_future();
  pending->warn = self.group.world().warn;
  pending->has_warned_of_failure = self.has_warned_of_failure;
  if (!self.queue) self.queue = std::make_unique<detail::CallQueue>();
  self.queue->submit([task] { (*task)(); });
  return Future<T>(std::move(pending));
}

Future<Reduced> Communicator::all_reduce_async(Dict dict, const ReduceOptions& given, CallSite site) {
  own_state();
  ReduceOptions options = given;
  const Submission submission(dict, options.stream, options.refusal);
  return submit<Reduced>([dict = std::move(dict), options = std::move(options), submission, site](State& self) {
    return self.run(State::identity_of(options, false), options, site, [&](Call& call) {
      const auto background = submission.await(call, self.devices);
      return self.all_reduce(call, dict, options);
    });
  });
}

Future<Contributions> Communicator::all_reduce_in_place_async(Dict& dict, const ReduceOptions& given, CallSite site) {
  own_state();
  ReduceOptions options = given;
  const Submission submission(dict, options.stream, options.refusal);
  return submit<Contributions>([&dict, options = std::move(options), submission, site](State& self) {
    return self.run(State::identity_of(options, true), options, site, [&](Call& call) {
      const auto background = submission.await(call, self.devices);
      return self.all_reduce_in_place(call, dict, options);
    });
  });
}

Future<std::vector<Dict>> Communicator::all_gather_async(Dict dict, const GatherOptions& options, CallSite site) {
  return submit_gather(std::move(dict), detail::Content::values, options, site);
}

Future<std::vector<Dict>> Communicator::submit_gather(Dict dict, detail::Content content, const GatherOptions& given,
                                                      CallSite site) {
  own_state();
  GatherOptions options = given;
  const Submission submission(dict, options.stream, options.refusal);
  return submit<std::vector<Dict>>(
      [dict = std::move(dict), content, options = std::move(options), submission, site](State& self) {
        return self.run({detail::CallKind::all_gather, options.label}, options, site, [&](Call& call) {
          const auto background = submission.await(call, self.devices);
          return self.exchange.run(call, {&dict, 1}, options, content);
        });
      });
}

}  // namespace dictcomm
