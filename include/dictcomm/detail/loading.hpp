// For a language binding, where turning a result into its own objects may run the user's code, and so fail on some
// ranks only.
#pragma once
#include <functional>
#include <vector>

#include <dictcomm/communicator.hpp>

namespace dictcomm::detail {

/// If any rank asks, the call has one more round, before which each rank runs its `load`. What that throws is thrown
/// on all ranks. Those that have made the plain call, blocking or async, take the round too.
template <class Result>
struct Loader {
  bool asks = false;
  std::function<void(const Result&)> load;
};

/// The blocking calls of Communicator, with a Loader.
struct DICTCOMM_API Loading {
  enum class Gather { all_gather, gather, broadcast };

  static Reduced all_reduce(Communicator& comm, const Dict& dict, const ReduceOptions& options, CallSite site,
                            const Loader<Reduced>& loader);
  /// A broadcast gives one dict.
  static std::vector<Dict> gather(Communicator& comm, Gather kind, const Dict& dict, int root,
                                  const GatherOptions& options, CallSite site, const Loader<std::vector<Dict>>& loader);
};

}  // namespace dictcomm::detail
