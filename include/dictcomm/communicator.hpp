#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <dictcomm/config.hpp>
#include <dictcomm/export.hpp>
#include <dictcomm/future.hpp>
#include <dictcomm/object.hpp>
#include <dictcomm/options.hpp>
#include <dictcomm/results.hpp>
#include <dictcomm/value.hpp>

namespace dictcomm {
namespace detail {
struct Loading;
struct CommunicatorAccess;
enum class Content : std::uint8_t;
}  // namespace detail

/// One rank's end of a group of processes.
///
/// Every rank makes the same calls in the same order, from one thread at a time. A call blocks until its result is
/// complete or its deadline has passed, and needs its inputs only until then. It throws Error: a recoverable one on
/// all ranks alike, after which the next call works, or a fatal one, which every later call throws again.
class DICTCOMM_API Communicator {
 public:
  /// Finds the launcher and meets the other ranks; with no launcher, a world of one. Throws `bootstrap`.
  static Communicator connect(const Config& config = {});
  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  /// Finishes the async calls, unless an exception is under way. Ranks that go on to make another call get an error at
  /// once. In a forked child this does nothing.
  ~Communicator();

  int rank() const;
  int size() const;
  /// This rank's place among those on its host.
  int local_rank() const;
  /// This process's rank at connect(), through any number of recoveries and splits.
  int original_rank() const;
  /// The original ranks that the recoveries which led to this communicator have left behind, ascending.
  std::vector<int> lost() const;

  /// Reduces values by key, over the union of all ranks' keys. Every rank gets the same bits.
  [[nodiscard]] Reduced all_reduce(const Dict& dict, const ReduceOptions& options = {},
                                   CallSite site = CallSite::here());
  /// The same for one number.
  template <detail::Number T>
  [[nodiscard]] Value all_reduce(T number, const ReduceOptions& options = {}, CallSite site = CallSite::here()) {
    // A u64 that no Value can hold goes as a tensor, so that all ranks hear of an overflow.
    if constexpr (std::integral<T>) {
      if (!std::in_range<std::int64_t>(number)) return reduce_one(Tensor::from({number}, {}), options, site);
    }
    return reduce_one(number, options, site);
  }
  /// Writes the result into `dict`, whose tensors keep their storage and dtype. Nothing is written before the ranks
  /// agree: only `overflow` and fatal errors can leave it half written.
  Contributions all_reduce_in_place(Dict& dict, const ReduceOptions& options = {}, CallSite site = CallSite::here());

  /// Every rank's dict, exactly as it was given, in rank order.
  [[nodiscard]] std::vector<Dict> all_gather(const Dict& dict, const GatherOptions& options = {},
                                             CallSite site = CallSite::here());
  /// The same for any type that Cereal can make. Ranks that pass different types get `schema_mismatch`.
  template <class T>
  [[nodiscard]] std::vector<T> all_gather_object(const T& object, const CallOptions& options = {},
                                                 CallSite site = CallSite::here()) {
    std::vector<T> objects;
    const auto save = [&](detail::ByteWriter& writer) { detail::save_bytes(object, writer); };
    const auto load = [&](int sender, detail::ByteView bytes) {
      detail::load_next(objects, static_cast<std::size_t>(sender), static_cast<std::size_t>(size()), bytes);
    };
    gather_objects(detail::object_type<T>(), save, load, options, site);
    return objects;
  }
  /// Every rank's dict on `root`, and none on the others.
  [[nodiscard]] std::vector<Dict> gather(const Dict& dict, int root, const GatherOptions& options = {},
                                         CallSite site = CallSite::here());
  /// On `root`, calls `take(rank, dict)` in rank order, and holds no other large dict meanwhile. Each turn has the
  /// whole timeout. `take` may not use this communicator; what it throws is `invalid_argument` on all ranks.
  void gather_each(const Dict& dict, int root, const std::function<void(int, Dict)>& take,
                   const GatherOptions& options = {}, CallSite site = CallSite::here());
  /// `parts[r]` of the root, on rank r. The others' `parts` is not read.
  [[nodiscard]] Dict scatter(const std::vector<Dict>& parts, int root, const GatherOptions& options = {},
                             CallSite site = CallSite::here());
  /// `parts[r]` goes to rank r, and the result's r-th dict has come from it. There must be size() parts.
  [[nodiscard]] std::vector<Dict> all_to_all(const std::vector<Dict>& parts, const GatherOptions& options = {},
                                             CallSite site = CallSite::here());
  /// A copy of the root's dict on every rank. The others' `dict` is not read.
  [[nodiscard]] Dict broadcast(const Dict& dict, int root, const GatherOptions& options = {},
                               CallSite site = CallSite::here());
  /// Makes `dict` equal to the root's. Its tensors keep their storage, so it needs the root's keys, dtypes and shapes;
  /// other values are replaced. Nothing is written unless it fits on all ranks. It needs a few MiB of scratch memory.
  void broadcast_in_place(Dict& dict, int root, const GatherOptions& options = {}, CallSite site = CallSite::here());
  /// Tells every rank which keys and types the ranks hold, and moves no values.
  Schema agree(const Dict& dict, const CallOptions& options = {}, CallSite site = CallSite::here());
  /// Returns once every rank has called it.
  void barrier(const CallOptions& options = {}, CallSite site = CallSite::here());

  // These two involve no other rank, and match in order for each pair. A send waits for its recv, and both get the same
  // errors; only a peer that is no other rank is an error of this one alone. Calls that wait for each other,
  // collectives too, are found within a second, and end with `timeout`.
  void send(const Dict& dict, int to, const GatherOptions& options = {}, CallSite site = CallSite::here());
  [[nodiscard]] Dict recv(int from, const GatherOptions& options = {}, CallSite site = CallSite::here());

  // These return at once, and run on a thread that the first of them starts. All calls, blocking ones too, run in the
  // order submitted, and an async call meets the blocking one on another rank. Errors come from Future::get().
  // Tensors must stay alive and unchanged until the future is ready; in place, so must `dict`.
  [[nodiscard]] Future<Reduced> all_reduce_async(Dict dict, const ReduceOptions& options = {},
                                                 CallSite site = CallSite::here());
  [[nodiscard]] Future<Contributions> all_reduce_in_place_async(Dict& dict, const ReduceOptions& options = {},
                                                                CallSite site = CallSite::here());
  [[nodiscard]] Future<std::vector<Dict>> all_gather_async(Dict dict, const GatherOptions& options = {},
                                                           CallSite site = CallSite::here());

  /// A communicator of the ranks that give the same color, in their order here, with this one's settings. It may
  /// outlive this one, and its errors count ranks in its own way.
  Communicator split(int color, const CallOptions& options = {}, CallSite site = CallSite::here());
  /// For a rank that has run out of data. It follows the others' calls with an empty dict, no weight and no part in
  /// `Missing`, and returns once all ranks have joined. The timeout is for each call followed. A call that needs
  /// something from it is `call_mismatch`. It throws the errors of those calls, and after a recoverable one may be
  /// called again.
  void join(const CallOptions& options = {}, CallSite site = CallSite::here());

  /// Returns on all survivors or on none, whichever ranks fail meanwhile. It stands if every survivor had entered it,
  /// which a rank that is lost need not have; the next call then throws the failure. With no failure it is a barrier.
  void commit(const CallOptions& options = {}, CallSite site = CallSite::here());
  /// A communicator of the survivors, in their order here, with this one's settings. All of them call it, after
  /// `peer_failed` or `peer_aborted`; more may fail meanwhile. It waits for the async calls, and ends this communicator
  /// if nothing else has. They must be a strict majority of the ranks that are not proved dead: without that, with
  /// fewer than `min_size`, or on a rank that has aborted or been left out, it throws `peer_failed`. After any other
  /// fatal error, it throws that.
  [[nodiscard]] Communicator recover(const RecoverOptions& options = {}, CallSite site = CallSite::here());

  /// Ends this communicator at once. Every other rank throws `peer_aborted` with this reason, from the first call that
  /// this rank has not made, and so does any later call here. Not a collective, and any thread may call it at any time,
  /// unless this object is being assigned to or destroyed. It leaves alone one that has been split or recovered from
  /// this.
  void abort(std::string_view reason);

  /// Waits for the async calls. Not a collective.
  Stats stats() const;

 private:
  friend struct detail::Loading;
  friend struct detail::CommunicatorAccess;
  struct State;
  explicit Communicator(std::unique_ptr<State> state);
  State& state() const;
  State& own_state() const;   // not in a forked child
  State& idle_state() const;  // and with no async call left
  template <class T, class Job>
  Future<T> submit(Job job);
  Future<std::vector<Dict>> submit_gather(Dict dict, detail::Content content, const GatherOptions& given,
                                          CallSite site);
  Value reduce_one(Value number, const ReduceOptions& options, CallSite site);
  void gather_objects(detail::ObjectType type, const std::function<void(detail::ByteWriter&)>& save,
                      const std::function<void(int, detail::ByteView)>& load, const CallOptions& options,
                      CallSite site);

  std::unique_ptr<State> state_;
};

}  // namespace dictcomm
