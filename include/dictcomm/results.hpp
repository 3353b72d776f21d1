#pragma once
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <dictcomm/export.hpp>
#include <dictcomm/key.hpp>
#include <dictcomm/value.hpp>

namespace dictcomm {
namespace detail {
struct ContributionTable;
struct SchemaEntries;
}  // namespace detail

/// Who took part in each value of a reduction. A path that no rank had has count and weight 0.
class DICTCOMM_API Contributions {
 public:
  /// The ranks that contributed.
  int count(const Path& path) const;
  /// A mean's denominator; for any other operation, the count.
  double weight(const Path& path) const;
  /// The ranks whose NaN or infinity made the result not finite.
  std::vector<int> non_finite_ranks(const Path& path) const;

 private:
  friend struct detail::ContributionTable;
  std::shared_ptr<const detail::ContributionTable> table_;
};

struct DICTCOMM_API Reduced : Contributions {
  Dict values;
};

/// What the ranks hold between them.
class DICTCOMM_API Schema {
 public:
  Schema() = default;
  explicit Schema(std::shared_ptr<const detail::SchemaEntries> entries) : entries_(std::move(entries)) {}

  /// The path of every value but nested dicts, whose keys stand in their place: rank 0's first, then each later rank's
  /// new ones.
  std::vector<Path> keys() const;
  /// Such as "f32[3,4]", or "f32[3,4] on rank 0 but f32[7,4] on rank 1". Throws `missing_key`.
  std::string type(const Path& path) const;
  /// The ranks on which the path has a value that is not null.
  std::vector<int> holders(const Path& path) const;

 private:
  std::shared_ptr<const detail::SchemaEntries> entries_;
};

/// This rank's totals since connect().
struct Stats {
  std::uint64_t calls = 0;
  std::uint64_t rounds = 0;  ///< times that it posted messages and waited for them
  std::uint64_t messages_sent = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t negotiations = 0;  ///< reductions in which new keys had to be announced
  std::uint64_t bytes_received = 0;
  std::vector<std::string> paths{};  ///< UCX's transports to each rank, such as "sysv+cma"; empty until first used
  /// How device memory goes to each rank: "direct (cuda_ipc)", or "staged: " and why. Empty until some has gone.
  std::vector<std::string> device_paths{};
  /// Time in calls during which nothing came from the other ranks. Between two barriers, a straggler's grows least.
  std::chrono::nanoseconds waited{};
};

}  // namespace dictcomm
