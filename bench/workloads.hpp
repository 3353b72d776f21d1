#pragma once
// What each rank holds at each step, and what the results must be. Nothing here communicates.
// Every value is a whole number up to 1024, so a sum is exact in any order and results are compared for equality.
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace dictcomm::bench {

constexpr std::size_t kKiB = 1024;
constexpr std::size_t kMiB = 1024 * kKiB;
constexpr int kLossCount = 32;

/// The 27-character key of a loss.
const std::string& loss_key(int index);
double loss_value(int index, int rank, int step);
double loss_weight(int rank, int step);
/// Bit i is set if the rank holds loss i. A ragged rank lacks 8 of them, drawn anew, at half of its steps.
std::uint32_t held_losses(bool ragged, int rank, int step);

struct LossSum {
  double value = 0;
  int holders = 0;
};
LossSum expected_loss(int index, bool ragged, int ranks, int step);
double expected_mean(int index, int ranks, int step);

/// A dict of doubles, step by step.
class Losses {
 public:
  enum class Mode {
    kept,      ///< the dict is kept, and its values change
    ragged,    ///< see held_losses(); the dict is built anew, untimed
    rebuilt,   ///< building the dict is part of each call
    new_keys,  ///< no key has been seen before; the dict is built anew, untimed
    in_turn,   ///< kLayouts kept dicts with other keys take turns
    nested,    ///< kept, as dicts of 8 within the dict
    weighted,  ///< kept; a mean with a weight that changes, and a rule that sums the first key
    tagged     ///< kept; each value is a new f32 tensor of no dimensions, tagged as torch's are
  };
  static constexpr int kLayouts = 4;
  using Entries = std::vector<std::pair<std::string, double>>;

  explicit Losses(Mode mode, int count = kLossCount, std::size_t key_length = 27)
      : mode_(mode), count_(count), key_length_(key_length) {}

  Mode mode() const { return mode_; }
  int count() const { return count_; }
  /// What a rank holds. They last until the next call.
  const Entries& entries(int rank, int step);
  /// Compares a result of `size` keys with a serial loop's. `is_right(key, sum)` looks at each key in turn.
  std::size_t count_wrong(int ranks, int step, std::size_t size,
                          const std::function<bool(const std::string&, const LossSum&)>& is_right);

 private:
  const std::vector<std::string>& keys(int step);

  Mode mode_;
  int count_;
  std::size_t key_length_;
  std::vector<std::string> keys_;
  Entries entries_;
};

/// One tensor of a workload.
struct Field {
  std::optional<std::int64_t> image;  ///< the key of the inner dict that holds it, if any
  std::string name;
  std::vector<std::int64_t> shape;
  bool integer = false;   ///< i64 if set, else f32
  std::size_t first = 0;  ///< the number of elements in the fields before it
  bool is_bf16 = false;   ///< in place of f32. Its values go up to 16 only, so that sums are still exact
  bool is_tagged = false;

  std::size_t elements() const;
  std::size_t bytes() const { return elements() * (integer ? 8 : is_bf16 ? 2 : 4); }
};
using Layout = std::vector<Field>;

Layout eval_layout(int rank);
Layout detections_layout(int rank);
Layout features_layout(int rank);
Layout grads_layout(std::size_t total_bytes, std::size_t keys, bool is_bf16 = false);
/// Tagged matrices, in dicts of 8 within the dict.
Layout modules_layout(std::size_t total_bytes, std::size_t keys);
std::size_t total_bytes(const Layout& layout);
std::size_t top_level_keys(const Layout& layout);

/// Writes the values that `rank` holds at `step`. They depend on their position too.
void fill(const Field& field, int rank, int step, std::span<std::byte> data);
/// How many elements differ from what `fill` writes. Data of the wrong size is wholly wrong.
std::size_t count_wrong(const Field& field, int rank, int step, std::span<const std::byte> data);
/// The same, for the sum of a float field over all ranks.
std::size_t count_wrong_sums(const Field& field, int ranks, int step, std::span<const std::byte> data);

}  // namespace dictcomm::bench
