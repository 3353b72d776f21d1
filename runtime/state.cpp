#include "runtime/state.hpp"

#include <fmt/format.h>

namespace dictcomm {

using detail::Call;
using detail::CallKind;

Communicator::State::State(detail::GroupParts parts, std::unique_ptr<detail::Journal> its_journal)
    : pool_use(parts.world), journal(std::move(its_journal)), group(std::move(parts)) {
  if (journal) journal->connected(group.world(), group.stats());
}

std::unique_ptr<Communicator::State> Communicator::State::make_child(
    detail::GroupParts parts, std::unique_ptr<detail::Journal> its_journal) const {
  if (const std::optional<int> device = devices.bound()) parts.world.settings.device = device;
  return std::make_unique<State>(std::move(parts), std::move(its_journal));
}

detail::CallIdentity Communicator::State::identity_of(const ReduceOptions& options, bool in_place) {
  if (!in_place)
    return {CallKind::all_reduce, options.label, 0, options.missing.value_or(Missing::skip), options.non_finite};
  // The default is Missing::error in all but this: it lets NonFinite::skip leave a value out.
  const auto missing =
      options.non_finite == NonFinite::skip ? options.missing : options.missing.value_or(Missing::error);
  return {CallKind::all_reduce_in_place, options.label, 0, missing, options.non_finite};
}

std::vector<Dict> Communicator::State::move(CallKind kind, std::span<const Dict> parts, int rank,
                                            const GatherOptions& options, CallSite site, const Loader* loader) {
  Pair* const pair = kind >= CallKind::send ? &pair_with(rank, kind, site) : nullptr;
  const int root = pair == nullptr ? rank : kind == CallKind::send ? pair->group.rank() : 1 - pair->group.rank();
  return run(pair != nullptr ? pair->group : group, {kind, options.label, root}, options, site, [&](Call& call) {
    // The wait of a collective would learn of this. That of a transfer need not, if it is short.
    if (pair != nullptr && group.detector()->has_failure()) throw group.detector()->failure();
    // So a sender returns only once its receiver has the dict.
    if (pair != nullptr || (loader != nullptr && loader->asks)) call.ask_to_confirm();
    std::vector<Dict> dicts =
        (pair != nullptr ? pair->exchange : exchange)
            .run(call, parts, options, loader != nullptr ? detail::Content::packed : detail::Content::values);
    call.confirm([&] {
      if (loader != nullptr) loader->load(dicts);
    });
    return dicts;
  });
}

Communicator::State::Pair& Communicator::State::pair_with(int peer, CallKind kind, CallSite site) {
  if (peer >= 0 && peer < group.size() && peer != group.rank())
    return pairs.try_emplace(peer, *this, peer).first->second;
  throw Error(Errc::invalid_argument,
              fmt::format("{} ({}): the peer {} is not another rank; this is rank {} of {}", detail::name(kind),
                          detail::describe(site), peer, group.rank(), group.size()),
              {group.rank()});
}

void Communicator::State::gather_each(const Dict& dict, int root, const std::function<void(int, Dict)>& take,
                                      const GatherOptions& given, CallSite site, detail::Content content) {
  GatherOptions options = given;
  if (!take && root == group.rank() && options.refusal.empty())
    options.refusal = "there is no function to take the dicts";
  const auto take_alone = [&](int sender, Dict part) {
    const std::unique_ptr<bool, void (*)(bool*)> taking(&(is_taking = true), [](bool* flag) { *flag = false; });
    take(sender, std::move(part));
  };
  run({CallKind::gather_each, options.label, root}, options, site,
      [&](Call& call) { exchange.run_in_turns(call, dict, take_alone, options, content); });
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
    const bool may_recover = known != nullptr && detail::is_survivable(*known, group.rank());
    const bool names_cause = may_recover || (known != nullptr && !known->recoverable() && !known->ranks().empty());
    fail(call, names_cause ? *known : blame_self(error), may_recover);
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

void Communicator::State::fail(Call& call, const Error& why, bool may_recover) noexcept {
  failure = Error(why.code(), call.title() + ": " + why.what(), why.ranks());
  if (!may_recover) why_not_recover = failure;
  if (!may_recover && group.detector() != nullptr) group.detector()->leave(why);
  if (journal) journal->end(group.world(), call.entry(why.what()), group.totals());
  abandon(why);
}

void Communicator::State::abandon(const Error& why) noexcept {
  if (group.detector() != nullptr) group.detector()->retire(why);  // first, as closing a device can be slow
  for (auto& [peer, pair] : pairs) pair.devices.abandon();
  devices.abandon();
  group.abandon(why);
}

}  // namespace dictcomm
