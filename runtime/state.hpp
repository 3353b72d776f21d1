#pragma once
#include <cxxabi.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include <dictcomm/communicator.hpp>

#include "base/process.hpp"
#include "runtime/collectives/gather.hpp"
#include "runtime/collectives/reduce/all_reduce.hpp"
#include "runtime/core/call_queue.hpp"
#include "runtime/device/memory.hpp"

namespace dictcomm {

/// All that a communicator keeps. While its queue has jobs, only those may make calls.
struct [[gnu::visibility("hidden")]] Communicator::State {
  State(detail::GroupParts parts, std::unique_ptr<detail::Journal> its_journal);

  /// Runs one call. Anything but an error that all ranks agreed on leaves them out of step, and so is fatal.
  template <class Options, class Body>
  auto run(const detail::CallIdentity& identity, const Options& options, CallSite site, Body body) {
    if (is_aborted.load(std::memory_order_acquire) && !failure) failure = abort_reason;
    if (failure) throw Error(*failure);
    detail::Call call(group, message, identity, options.timeout, options.refusal, site);
    if (journal) journal->begin(group.totals());
    try {
      if constexpr (std::is_void_v<decltype(body(call))>) {
        body(call);
        finish(call);
      } else {
        auto result = body(call);
        finish(call);
        return result;
      }
    } catch (...) {
      rethrow(call);
    }
  }

  static detail::CallIdentity identity_of(const ReduceOptions& options, bool in_place);
  Reduced all_reduce(detail::Call & call, const Dict& dict, const ReduceOptions& options) {
    Reduced result;
    reducer.run(call, dict, options, result.values, result);
    return result;
  }
  Contributions all_reduce_in_place(detail::Call & call, Dict & dict, const ReduceOptions& options) {
    Contributions contributions;
    reducer.run(call, dict, options, dict, contributions);
    return contributions;
  }
  std::vector<Dict> gather(detail::Call & call, const Dict& dict, const GatherOptions& options) {
    const auto input = [&dict]() -> const Dict& { return dict; };
    return gatherer.run(call, input, options);
  }

  /// Tells the other ranks that this one makes no more calls. Any thread may call it; the first reason stands.
  void abort(const Error& why);
  bool is_forked() const { return forks != detail::fork_count(); }
  std::string name() const { return group.world().name({group.rank()}); }

  detail::PoolUse pool_use;                  // first, so that it goes last
  std::unique_ptr<detail::Journal> journal;  // only if asked for
  detail::Group group;
  detail::ByteWriter message;
  detail::Devices devices{group};
  detail::Gatherer gatherer{devices};
  detail::Reducer reducer{group, devices};
  std::optional<Error> failure;
  std::optional<Error> abort_reason;  // written before is_aborted, and never again
  std::atomic<bool> is_aborted = false;
  std::once_flag aborting;
  const std::shared_ptr<std::atomic<bool>> has_warned_of_failure =
      std::make_shared<std::atomic<bool>>();  // futures share it
  const unsigned forks = detail::fork_count();
  const int exceptions = std::uncaught_exceptions();
  std::unique_ptr<detail::CallQueue> queue;  // from the first async call on; last, as its jobs use the rest

 private:
  void finish(detail::Call & call, std::string_view error = {}) {
    call.finish();
    if (journal) journal->end(group.world(), call.entry(error), group.totals());
  }
  [[noreturn]] void rethrow(detail::Call & call);
  Error blame_self(const std::exception& cause) const;
  void fail(detail::Call & call, const Error& why) noexcept;
};

/// What the library needs of a Communicator beyond its public face.
struct detail::CommunicatorAccess {
  /// All ranks call this together.
  static Communicator make(GroupParts parts, std::unique_ptr<Journal> journal = nullptr) {
    return Communicator(std::make_unique<Communicator::State>(std::move(parts), std::move(journal)));
  }
  static Group& group(Communicator& comm) { return comm.state().group; }
};

}  // namespace dictcomm
