#include "runtime/state.hpp"

namespace dictcomm {

using detail::Call;
using detail::CallKind;

Communicator::State::State(detail::GroupParts parts, std::unique_ptr<detail::Journal> its_journal)
    : pool_use(parts.world), journal(std::move(its_journal)), group(std::move(parts)) {
  if (journal) journal->connected(group.world(), group.stats());
}

detail::CallIdentity Communicator::State::identity_of(const ReduceOptions& options, bool in_place) {
  if (!in_place)
    return {CallKind::all_reduce, options.label, 0, options.missing.value_or(Missing::skip), options.non_finite};
  // The default is Missing::error in all but this: it lets NonFinite::skip leave a value out.
  const auto missing =
      options.non_finite == NonFinite::skip ? options.missing : options.missing.value_or(Missing::error);
  return {CallKind::all_reduce_in_place, options.label, 0, missing, options.non_finite};
}

void Communicator::State::abort(const Error& why) {
  std::call_once(aborting, [&] {
    abort_reason = why;
    is_aborted = true;
    // A call may be running on another thread. It hears of this from the failure detector, and closes the links itself.
    if (group.detector() != nullptr) group.detector()->leave(why);
  });
}

void Communicator::State::rethrow(Call& call) {
  try {
    throw;
  } catch (const std::exception& error) {
    if (call.was_rejected()) {
      finish(call, error.what());
      throw;
    }
    const auto* known = dynamic_cast<const Error*>(&error);
    fail(call, known != nullptr && !known->recoverable() && !known->ranks().empty() ? *known : blame_self(error));
  } catch (const abi::__forced_unwind&) {
    fail(call, blame_self(std::runtime_error("its thread was cancelled")));
    throw;
  } catch (...) {
    fail(call, blame_self(std::runtime_error("something that is no std::exception was thrown")));
  }
  throw Error(*failure);
}

Error Communicator::State::blame_self(const std::exception& cause) const {
  const auto* error = dynamic_cast<const Error*>(&cause);
  return {
      error != nullptr && !error->recoverable() ? error->code() : Errc::peer_failed,
      name() + " failed: " + (dynamic_cast<const std::bad_alloc*>(&cause) != nullptr ? "out of memory" : cause.what()),
      {group.rank()}};
}

void Communicator::State::fail(Call& call, const Error& why) noexcept {
  failure = Error(why.code(), call.title() + ": " + why.what(), why.ranks());
  if (group.detector() != nullptr) group.detector()->leave(why);  // first, as closing a device can be slow
  if (journal) journal->end(group.world(), call.entry(why.what()), group.totals());
  devices.abandon();
  group.abandon(why);
}

}  // namespace dictcomm
