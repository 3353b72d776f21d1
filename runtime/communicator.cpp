#include <dictcomm/communicator.hpp>

#include "base/quarantine.hpp"
#include "base/waiting.hpp"
#include "runtime/collectives/broadcast_in_place.hpp"
#include "runtime/collectives/gather_objects.hpp"
#include "runtime/collectives/schema.hpp"
#include "runtime/connect.hpp"
#include "runtime/core/split.hpp"
#include "runtime/state.hpp"
#include "serialization/describe.hpp"

namespace dictcomm {

using detail::ByteWriter;
using detail::Call;
using detail::CallKind;
using detail::Content;

Communicator::Communicator(std::unique_ptr<State> state) : state_(std::move(state)) {}
Communicator::Communicator(Communicator&& other) noexcept = default;
Communicator& Communicator::operator=(Communicator&& other) noexcept {
  Communicator old(std::move(other));
  std::swap(state_, old.state_);
  return *this;
}

Communicator::~Communicator() {
  if (!state_) return;
  // A child shares UCX's memory and sockets with its parent, so closing anything would break them there.
  if (state_->is_forked()) {
    detail::keep_forever(std::move(state_));
  } else if (std::uncaught_exceptions() > state_->exceptions) {
    state_->abort(Error(Errc::peer_aborted,
                        state_->name() + " left because of an exception; its own output should say which", {rank()}));
  }
}

void Communicator::abort(std::string_view reason) {
  own_state().abort(Error(Errc::peer_aborted, state().name() + " aborted: " + detail::quote(reason), {rank()}));
}

Communicator Communicator::connect(const Config& config) {
  std::unique_ptr<detail::Journal> journal = detail::Journal::open(detail::read_settings(config));
  detail::GroupParts parts = detail::connect_world(config);
  if (journal) journal->placed(parts.world.rank, parts.world.local_rank());
  try {
    return detail::CommunicatorAccess::make(std::move(parts), std::move(journal));
  } catch (const Error& error) {
    if (error.code() != Errc::timeout) throw;
    throw Error(Errc::bootstrap, error.what(), error.ranks());
  }
}

Communicator::State& Communicator::state() const {
  if (!state_) throw Error(Errc::invalid_argument, "this communicator has been moved from");
  return *state_;
}

Communicator::State& Communicator::own_state() const {
  if (!state().is_forked()) return *state_;
  throw Error(Errc::invalid_argument,
              "this communicator belongs to the parent of this forked process; make the call there");
}

Communicator::State& Communicator::idle_state() const {
  own_state().refuse_if_taking();
  if (!state_->queue) return *state_;
  if (state_->queue->is_own_thread())
    throw Error(Errc::invalid_argument, "a call was made inside an async one, such as from Config::on_warning");
  const auto& interrupted = state_->group.world().interrupted;
  while (!state_->queue->drain_for(detail::kInterruptionPeriod)) {  // each async call has a deadline
    if (interrupted && interrupted()) state_->abort(detail::interruption(state_->group.world()));
  }
  return *state_;
}

int Communicator::rank() const { return state().group.rank(); }
int Communicator::size() const { return state().group.size(); }
int Communicator::local_rank() const { return state().group.world().local_rank(); }
Stats Communicator::stats() const {
  const bool is_inside_a_call = own_state().is_taking || (state_->queue && state_->queue->is_own_thread());
  Stats stats = (is_inside_a_call ? *state_ : idle_state()).group.stats();
  stats.device_paths = state_->devices.paths();
  for (const auto& [peer, pair] : state_->pairs) {
    const std::vector<std::string> paths = pair.devices.paths();
    if (paths.empty()) continue;
    stats.device_paths.resize(size());
    stats.device_paths[rank()] = "self";
    if (stats.device_paths[peer].empty()) stats.device_paths[peer] = paths[1 - pair.group.rank()];
  }
  return stats;
}

Reduced Communicator::all_reduce(const Dict& dict, const ReduceOptions& options, CallSite site) {
  return idle_state().run(State::identity_of(options, false), options, site,
                          [&](Call& call) { return state_->all_reduce(call, dict, options); });
}

Value Communicator::reduce_one(Value number, const ReduceOptions& options, CallSite site) {
  const Key key = "value";
  Dict dict;
  dict[key] = std::move(number);
  return std::move(all_reduce(dict, options, site).values[key]);
}

Contributions Communicator::all_reduce_in_place(Dict& dict, const ReduceOptions& options, CallSite site) {
  return idle_state().run(State::identity_of(options, true), options, site,
                          [&](Call& call) { return state_->all_reduce_in_place(call, dict, options); });
}

std::vector<Dict> Communicator::all_gather(const Dict& dict, const GatherOptions& options, CallSite site) {
  return idle_state().move(CallKind::all_gather, {&dict, 1}, 0, options, site);
}

std::vector<Dict> Communicator::gather(const Dict& dict, int root, const GatherOptions& options, CallSite site) {
  return idle_state().move(CallKind::gather, {&dict, 1}, root, options, site);
}

void Communicator::gather_each(const Dict& dict, int root, const std::function<void(int, Dict)>& take,
                               const GatherOptions& options, CallSite site) {
  idle_state().gather_each(dict, root, take, options, site, detail::Content::values);
}

Dict Communicator::scatter(const std::vector<Dict>& parts, int root, const GatherOptions& options, CallSite site) {
  return std::move(idle_state().move(CallKind::scatter, parts, root, options, site).front());
}

std::vector<Dict> Communicator::all_to_all(const std::vector<Dict>& parts, const GatherOptions& options,
                                           CallSite site) {
  return idle_state().move(CallKind::all_to_all, parts, 0, options, site);
}

Dict Communicator::broadcast(const Dict& dict, int root, const GatherOptions& options, CallSite site) {
  return std::move(idle_state().move(CallKind::broadcast, {&dict, 1}, root, options, site).front());
}

void Communicator::send(const Dict& dict, int to, const GatherOptions& options, CallSite site) {
  idle_state().move(CallKind::send, {&dict, 1}, to, options, site);
}

Dict Communicator::recv(int from, const GatherOptions& options, CallSite site) {
  return std::move(idle_state().move(CallKind::recv, {}, from, options, site).front());
}

void Communicator::broadcast_in_place(Dict& dict, int root, const GatherOptions& options, CallSite site) {
  idle_state().run({CallKind::broadcast_in_place, options.label, root}, options, site, [&](Call& call) {
    detail::broadcast_in_place(call, state_->exchange, state_->devices, dict, options);
  });
}

void Communicator::gather_objects(detail::ObjectType type, const std::function<void(ByteWriter&)>& save,
                                  const std::function<void(int, detail::ByteView)>& load, const CallOptions& options,
                                  CallSite site) {
  idle_state().run({CallKind::all_gather_object, options.label}, options, site,
                   [&](Call& call) { detail::gather_objects(call, state_->exchange, type, save, load); });
}

Schema Communicator::agree(const Dict& dict, const CallOptions& options, CallSite site) {
  return idle_state().run({CallKind::agree, options.label}, options, site,
                          [&](Call& call) { return detail::agree(call, dict); });
}

void Communicator::barrier(const CallOptions& options, CallSite site) {
  idle_state().run({CallKind::barrier, options.label}, options, site, [](Call& call) { call.meet(); });
}

Communicator Communicator::split(int color, const CallOptions& options, CallSite site) {
  std::unique_ptr<State> child;
  idle_state().run({CallKind::split, options.label}, options, site, [&](Call& call) {
    detail::split(call, color, options.timeout, [&](detail::GroupParts parts) {
      child = state_->make_child(std::move(parts), state_->journal ? state_->journal->for_group(color) : nullptr);
    });
  });
  return Communicator(std::move(child));
}

void Communicator::join(const CallOptions& options, CallSite site) {
  State& self = idle_state();
  const auto follow = [&self](Call& call) {
    const detail::CallIdentity& theirs = call.follow();
    const ReduceOptions weightless{.weight = 0, .missing = theirs.missing, .non_finite = theirs.non_finite};
    Dict none;
    // clang-format off
    switch (theirs.kind) {
      case CallKind::all_reduce: self.all_reduce(call, none, weightless); break;
      case CallKind::all_reduce_in_place: self.all_reduce_in_place(call, none, weightless); break;
      case CallKind::broadcast_in_place: detail::broadcast_in_place(call, self.exchange, self.devices, none, {}); break;
      case CallKind::agree: detail::agree(call, none); break;
      case CallKind::barrier: case CallKind::commit: case CallKind::join: call.meet(); break;
      case CallKind::gather_each: self.exchange.run_in_turns(call, none, {}, {}, Content::none); break;
      default: self.exchange.run(call, std::vector<Dict>(detail::Pattern(call).parts()), {}, Content::none);
    }
    // clang-format on
    return theirs.kind;
  };
  // Each turn is one call of the others, and has a deadline.
  while (self.run({CallKind::join, options.label}, options, site, follow) != CallKind::join) continue;
}

}  // namespace dictcomm
