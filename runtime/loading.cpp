#include <dictcomm/detail/loading.hpp>

#include "runtime/state.hpp"

namespace dictcomm::detail {
namespace {

template <class Result, class Body>
Result run_and_load(Call& call, const Loader<Result>& loader, Body body) {
  if (loader.asks) call.ask_to_confirm();
  Result result = body();
  call.confirm([&] { loader.load(result); });
  return result;
}

}  // namespace

Reduced Loading::all_reduce(Communicator& comm, const Dict& dict, const ReduceOptions& options, CallSite site,
                            const Loader<Reduced>& loader) {
  Communicator::State& state = comm.idle_state();
  return state.run(Communicator::State::identity_of(options, false), options, site, [&](Call& call) {
    return run_and_load(call, loader, [&] { return state.all_reduce(call, dict, options); });
  });
}

std::vector<Dict> Loading::gather(Communicator& comm, Gather kind, const Dict& dict, int root,
                                  const GatherOptions& options, CallSite site,
                                  const Loader<std::vector<Dict>>& loader) {
  constexpr CallKind kKinds[] = {CallKind::all_gather, CallKind::gather, CallKind::broadcast};
  Communicator::State& state = comm.idle_state();
  return state.run({kKinds[static_cast<int>(kind)], options.label, root}, options, site, [&](Call& call) {
    return run_and_load(call, loader, [&] { return state.gather(call, dict, options); });
  });
}

}  // namespace dictcomm::detail
