#pragma once
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <dictcomm/options.hpp>

#include "runtime/collectives/reduce/partial.hpp"
#include "runtime/collectives/reduce/tensor_job.hpp"
#include "serialization/skeleton.hpp"

namespace dictcomm::detail {

/// All that follows from who has what, whatever the values: the result's keys, types and jobs, or why there can be no
/// result. It is the same on all ranks, and a plan keeps it for as long as the ranks bring the same keys.
struct Outcome {
  /// What it depends on, beside the plan and the counts.
  struct Terms {
    bool in_place;
    std::optional<Missing> missing;  ///< as in CallIdentity
    std::uint32_t active_ranks;      ///< those that Missing::zero may stand in for
    bool is_weighted;
    std::uint16_t packed_bytes;  ///< tensors of up to this size are reduced together; at most Plan::kPackedBytes

    friend bool operator==(const Terms&, const Terms&) = default;
  };

  /// One field.
  struct Row {
    const Slot* slot;  ///< the lowest rank's that is not null; null if no rank has the path
    Counts counts;
    Given given;
    std::uint32_t children;
    std::uint32_t source;  ///< the field that is reduced for it, which is itself unless it is tied
    bool adds_zero;        ///< for the ranks that Missing::zero stands in for

    const Form& form() const { return slot->form; }
    bool is_device_job(bool device_jobs) const { return device_jobs && !given.on_host; }
  };

  /// The plan's outcome for this total of all ranks, found anew only if it has none that fits.
  static const std::shared_ptr<Outcome>& of(Partial& total, const Terms& terms, const std::shared_ptr<KeyTable>& table);

  Recipe recipe_of(const Row& row) const {
    return recipe_for(row.form().dtype(), row.form().op(), row.counts.weighted != 0, terms.in_place);
  }
  /// The job for one tensor, without weights, input and output.
  TensorJob job_of(std::uint32_t field) const;
  /// The field of a path that some rank has. Any thread may ask.
  std::optional<std::uint32_t> find(const Path& path) const;

  Terms terms{};
  std::vector<Row> rows;
  std::vector<std::uint32_t> order;  ///< the fields that some rank has: parents first, siblings in the result's order
  std::uint32_t top_level = 0;       ///< how many of them have no parent
  std::vector<TensorJob> jobs;

  std::optional<std::uint32_t> mismatch;    ///< the first field whose forms cannot be reduced together
  std::optional<std::uint32_t> incomplete;  ///< the first that is missing, where all ranks must have all
  std::uint64_t bytes = 0;                  ///< of the result's tensors
  std::uint64_t new_bytes = 0;              ///< of those that some rank must allocate
  bool any_on_device = false;
  bool any_adds_zero = false;
  bool is_all_storage = true;    ///< in place, every rank has every tensor, and there is nothing else to write
  bool is_uniform_part = false;  ///< all ranks have the same entries, and those are not all of the plan's

  bool is_repeated = false;                ///< it has served before
  std::uint32_t builds = 0;                ///< of results that could be recycled, since one last was
  std::shared_ptr<Skeleton::Shelf> shelf;  ///< for this rank's last result, once its user has dropped it

 private:
  void list_entries(const Partial& total);
  void find_rows(const Partial& total);
  void find_faults(const Plan& plan);
  void take_stock(const Plan& plan, std::uint32_t ranks);
  void find_tie_sources();
  void find_jobs(const Partial& total);

  std::shared_ptr<const KeyTable> table_;  // keeps the slots alive
  std::vector<std::uint32_t> firsts_;
  std::vector<Counts> counts_;
  std::vector<std::uint64_t> listed_;  // the entries that some rank has, under the lowest rank that does
  mutable std::mutex mutex_;
  mutable std::vector<std::uint32_t> by_hash_;  // built by the first look-up among many rows
};

}  // namespace dictcomm::detail
