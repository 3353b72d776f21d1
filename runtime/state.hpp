#pragma once
#include <cxxabi.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include <dictcomm/communicator.hpp>
#include <dictcomm/detail/loading.hpp>

#include "base/process.hpp"
#include "runtime/collectives/exchange.hpp"
#include "runtime/collectives/reduce/all_reduce.hpp"
#include "runtime/core/call_queue.hpp"
#include "runtime/device/memory.hpp"

namespace dictcomm {

/// All that a communicator keeps. While its queue has jobs, only those may make calls.
struct [[gnu::visibility("hidden")]] Communicator::State {
  State(detail::GroupParts parts, std::unique_ptr<detail::Journal> its_journal);

  /// What the sends and receives with one peer keep.
  struct Pair {
    Pair(State& state, int peer) : group(state.group, peer), devices(group, state.devices) {}

    detail::Group group;
    detail::Devices devices;
    detail::Exchange exchange{devices};
  };
  using Loader = detail::Loader<std::vector<Dict>>;

  /// Runs one collective.
  template <class Options, class Body>
  auto run(const detail::CallIdentity& identity, const Options& options, CallSite site, Body body) {
    return run(group, identity, options, site, body);
  }

  /// Runs one call. Anything but an error that all its ranks agreed on leaves them out of step, and so is fatal.
  template <class Options, class Body>
  auto run(detail::Group & ranks, const detail::CallIdentity& identity, const Options& options, CallSite site,
           Body body) {
    if (is_aborted.load(std::memory_order_acquire) && !failure) failure = abort_reason;
    if (failure) throw Error(*failure);
    detail::Call call(ranks, message, identity, options.timeout, options.refusal, site);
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
  /// A call of one of Exchange's kinds, where `rank` is the root or the peer. With a loader, the parts are packed.
  std::vector<Dict> move(detail::CallKind kind, std::span<const Dict> parts, int rank, const GatherOptions& options,
                         CallSite site, const Loader* loader = nullptr);
  void gather_each(const Dict& dict, int root, const std::function<void(int, Dict)>& take, const GatherOptions& options,
                   CallSite site, detail::Content content);

  /// `kind` is commit, or recover for the first call of a communicator of survivors.
  void commit(detail::CallKind kind, const CallOptions& options, CallSite site);
  std::unique_ptr<State> recover(const RecoverOptions& options, CallSite site);
  /// For some of these ranks, on the same device.
  std::unique_ptr<State> make_child(detail::GroupParts parts, std::unique_ptr<detail::Journal> its_journal) const;

  /// Tells the other ranks that this one makes no more calls. Any thread may call it; the first reason stands.
  void abort(const Error& why);
  void refuse_if_taking() const {
    if (is_taking) throw Error(Errc::invalid_argument, "a call was made inside gather_each, on its own communicator");
  }
  bool is_forked() const { return forks != detail::fork_count(); }
  std::string name() const { return group.world().name({group.rank()}); }

  detail::PoolUse pool_use;                  // first, so that it goes last
  std::unique_ptr<detail::Journal> journal;  // only if asked for
  detail::Group group;
  detail::ByteWriter message;
  detail::Devices devices{group};
  detail::Exchange exchange{devices};
  detail::Reducer reducer{group, devices};
  std::map<int, Pair> pairs;  // by peer
  bool is_taking = false;     // in gather_each, which runs the caller's code
  std::optional<Error> failure;
  std::optional<Error> why_not_recover;
  std::optional<Error> abort_reason;  // written before is_aborted, and never again
  std::atomic<bool> is_aborted = false;
  std::once_flag aborting;
  const std::shared_ptr<std::atomic<bool>> has_warned_of_failure =
      std::make_shared<std::atomic<bool>>();  // futures share it
  const unsigned forks = detail::fork_count();
  const int exceptions = std::uncaught_exceptions();
  std::unique_ptr<detail::CallQueue> queue;  // from the first async call on; last, as its jobs use the rest

 private:
  Pair& pair_with(int peer, detail::CallKind kind, CallSite site);
  void finish(detail::Call & call, std::string_view error = {}) {
    call.finish();
    if (journal) journal->end(group.world(), call.entry(error), group.totals());
  }
  [[noreturn]] void rethrow(detail::Call & call);
  Error blame_self(const std::exception& cause) const;
  void fail(detail::Call & call, const Error& why, bool may_recover = false) noexcept;
  void abandon(const Error& why) noexcept;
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
