#pragma once
// Every field has an initialiser, so that designated initialisers raise no warning. New fields go last.
#include <optional>
#include <string>
#include <vector>

#include <dictcomm/config.hpp>
#include <dictcomm/detail/concepts.hpp>
#include <dictcomm/device.hpp>
#include <dictcomm/key.hpp>
#include <dictcomm/op.hpp>

namespace dictcomm {

/// What a key means that is absent or null on some ranks.
enum class Missing {
  skip,  ///< reduce over the ranks that have it
  zero,  ///< it counts as 0, with that rank's weight
  error  ///< throw `missing_key`
};

/// What a value means that holds a NaN or an infinity.
enum class NonFinite {
  propagate,  ///< as IEEE arithmetic does; see Contributions::non_finite_ranks
  skip,       ///< that rank's value for that key is absent
  error       ///< throw `non_finite`
};

/// Where gathered tensors arrive. A device is always the receiver's own; `as_sent` gives the host if it has none.
enum class Place { as_sent, host, device };

/// A rank's share of a mean: finite and not negative. Takes any number type without narrowing.
struct Weight {
  template <detail::Number T>
  constexpr Weight(T weight) : value(static_cast<double>(weight)) {}
  double value;
};

/// Another operation or weight for `key` and all beneath it. The longest path wins, and then the last rule.
struct KeyRule {
  Path key;
  std::optional<Op> op{};
  std::optional<Weight> weight{};
};

struct CallOptions {
  std::string label{};  ///< must be equal on all ranks: "train/120" catches a skipped step
  Timeout timeout{};    ///< in place of Config::timeout
  /// Why this rank has no input to give. Unless it is empty, the call is `invalid_argument` on all ranks, with this
  /// text.
  std::string refusal{};
};

/// `missing`, `non_finite` and `label` must be equal on all ranks, and a key's operation on all that hold it.
struct ReduceOptions {
  Op op = Op::sum;
  Weight weight = 1;
  std::optional<Missing> missing{};  ///< `skip` by default; in place, `error`
  NonFinite non_finite = NonFinite::propagate;
  std::vector<KeyRule> rules{};
  std::string label{};
  Timeout timeout{};
  Stream stream{};
  std::string refusal{};
  DeviceAllocator allocator{};
  /// Lets the call return while the copy of its device results is still in `stream`, as NCCL's calls do. That saves a
  /// small reduction one of its two waits for the device. An async call ignores it.
  bool stream_ordered = false;
};

struct GatherOptions {
  Place place = Place::as_sent;
  std::string label{};
  Timeout timeout{};
  Stream stream{};
  std::string refusal{};
  DeviceAllocator allocator{};
};

struct RecoverOptions {
  int min_size = 1;   ///< with fewer survivors, recover() throws `peer_failed`
  Timeout timeout{};  ///< in place of Config::timeout
};

/// Where a call was made, for error messages. It is a default argument of every call.
struct CallSite {
  static constexpr CallSite here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
  const char* file;
  int line;
};

}  // namespace dictcomm
