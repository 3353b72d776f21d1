// For a language binding, which sends packed dicts. Turning a result into its own objects may run the user's code, and
// so fail on some ranks only.
#pragma once
#include <functional>
#include <span>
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

/// Calls of Communicator, with a Loader. But for a reduction's, the dicts given are packed, and so are those that come
/// from a binding.
struct DICTCOMM_API Loading {
  enum class Kind { all_gather, gather, broadcast, scatter, all_to_all, send, recv };

  static Reduced all_reduce(Communicator& comm, const Dict& dict, const ReduceOptions& options, CallSite site,
                            const Loader<Reduced>& loader);
  /// `rank` is the root or the peer. Gives all the dicts that this rank receives.
  static std::vector<Dict> exchange(Communicator& comm, Kind kind, std::span<const Dict> parts, int rank,
                                    const GatherOptions& options, CallSite site,
                                    const Loader<std::vector<Dict>>& loader);
  static void gather_each(Communicator& comm, const Dict& dict, int root, const std::function<void(int, Dict)>& take,
                          const GatherOptions& options, CallSite site);
  static Future<std::vector<Dict>> all_gather_async(Communicator& comm, Dict dict, const GatherOptions& options,
                                                    CallSite site);
};

}  // namespace dictcomm::detail
