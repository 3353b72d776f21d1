#include <dictcomm/detail/loading.hpp>

#include "runtime/state.hpp"

namespace dictcomm::detail {

Reduced Loading::all_reduce(Communicator& comm, const Dict& dict, const ReduceOptions& options, CallSite site,
                            const Loader<Reduced>& loader) {
  Communicator::State& state = comm.idle_state();
  return state.run(Communicator::State::identity_of(options, false), options, site, [&](Call& call) {
    if (loader.asks) call.ask_to_confirm();
    Reduced result = state.all_reduce(call, dict, options);
    call.confirm([&] { loader.load(result); });
    return result;
  });
}

std::vector<Dict> Loading::exchange(Communicator& comm, Kind kind, std::span<const Dict> parts, int rank,
                                    const GatherOptions& options, CallSite site,
                                    const Loader<std::vector<Dict>>& loader) {
  constexpr CallKind kKinds[] = {CallKind::all_gather, CallKind::gather, CallKind::broadcast, CallKind::scatter,
                                 CallKind::all_to_all, CallKind::send,   CallKind::recv};
  return comm.idle_state().move(kKinds[static_cast<int>(kind)], parts, rank, options, site, &loader);
}

void Loading::gather_each(Communicator& comm, const Dict& dict, int root, const std::function<void(int, Dict)>& take,
                          const GatherOptions& options, CallSite site) {
  comm.idle_state().gather_each(dict, root, take, options, site, Content::packed);
}

Future<std::vector<Dict>> Loading::all_gather_async(Communicator& comm, Dict dict, const GatherOptions& options,
                                                    CallSite site) {
  return comm.submit_gather(std::move(dict), Content::packed, options, site);
}

}  // namespace dictcomm::detail
