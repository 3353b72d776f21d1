// commit() and recover(). The survivors' agreement is in transports/membership, and their new Group in core/regrouping.
#include <fmt/format.h>

#include "runtime/core/regrouping.hpp"
#include "runtime/state.hpp"

namespace dictcomm {

using detail::CallKind;

void Communicator::State::commit(CallKind kind, const CallOptions& options, CallSite site) {
  const bool had_failed = failure.has_value();
  try {
    return run({kind, options.label}, options, site, [](detail::Call& call) { call.meet(); });
  } catch (const Error& error) {
    const bool is_survivor = !error.recoverable() && !why_not_recover && !is_aborted;
    // Unless this survivor has entered it, it cannot stand.
    if (!is_survivor || had_failed || !group.detector()->is_in_commit()) throw;
  }
  // Others may have got all their messages, and returned.
  bool stands = false;
  try {
    stands = detail::Regrouping(group, group.deadline().title_and_site(), options.timeout).await_commit();
  } catch (const Error& error) {
    failure = why_not_recover = error;
  }
  const Error cause = failure.value();
  if (!stands) throw Error(cause);
  failure = Error(cause.code(), fmt::format("after {}", cause.what()), cause.ranks());
}

std::unique_ptr<Communicator::State> Communicator::State::recover(const RecoverOptions& options, CallSite site) {
  const std::string title = fmt::format("recover ({})", detail::describe(site));
  if (options.min_size < 1)
    throw Error(Errc::invalid_argument,
                fmt::format("{}: min_size is {}, but must be 1 or more", title, options.min_size));
  if (options.timeout && options.timeout->count() <= 0)
    throw Error(Errc::invalid_argument, title + ": the timeout must be positive");
  if (is_aborted)
    throw Error(Errc::peer_failed, fmt::format("{}: {}, and so is left out", title, abort_reason->what()),
                {group.rank()});
  if (why_not_recover) throw Error(*why_not_recover);
  if (!failure) {
    failure = Error(Errc::peer_failed, name() + " has called recover()");
    abandon(*failure);
  }

  std::unique_ptr<State> next;
  try {
    detail::Regrouping(group, title, options.timeout).run(options.min_size, [&](detail::GroupParts parts) {
      const CallOptions in_time{.timeout = parts.world.settings.connect_timeout};
      auto attempt = make_child(std::move(parts), journal ? std::make_unique<detail::Journal>(*journal) : nullptr);
      attempt->commit(CallKind::recover, in_time, site);  // so that all survivors return the same one
      next = std::move(attempt);
    });
  } catch (const Error& error) {
    why_not_recover = error;
    throw;
  }
  why_not_recover =
      Error(Errc::invalid_argument, title + ": this communicator has been recovered; use the one returned");
  std::call_once(aborting, [] {});  // from here on, abort() must not reach the detector
  group.release_detector();
  return next;
}

void Communicator::commit(const CallOptions& options, CallSite site) {
  idle_state().commit(CallKind::commit, options, site);
}

Communicator Communicator::recover(const RecoverOptions& options, CallSite site) {
  return Communicator(idle_state().recover(options, site));
}

int Communicator::original_rank() const { return state().group.world().original(rank()); }
std::vector<int> Communicator::lost() const { return state().group.world().lost; }

}  // namespace dictcomm
