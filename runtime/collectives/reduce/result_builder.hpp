#pragma once
#include <span>
#include <utility>
#include <vector>

#include "runtime/collectives/reduce/device_results.hpp"
#include "runtime/collectives/reduce/ledger.hpp"
#include "runtime/collectives/reduce/number.hpp"
#include "runtime/collectives/reduce/survey.hpp"
#include "runtime/collectives/reduce/tally.hpp"
#include "runtime/collectives/reduce/tensor_job.hpp"
#include "serialization/dict_storage.hpp"

namespace dictcomm::detail {

/// Whether some rank gave this single number as an integer tensor, which in place could not take the result.
bool mixes_floats_into_integers(const Cell& cell);

inline bool is_device_job(const Cell& cell, bool device_jobs) {
  return device_jobs && (cell.facts.flags & Facts::kOnHost) == 0;
}

inline Recipe recipe_of(const Cell& cell, bool in_place) {
  const Form& form = cell.slot->form;
  return recipe_for(form.dtype(), form.op(), (cell.facts.flags & Facts::kWeighted) != 0, in_place);
}

/// Turns a Tally into the result: its structure and single numbers at once, and a job for each larger tensor.
class ResultBuilder {
 public:
  struct Request {
    const Tally& tally;
    std::span<const Held> held;
    bool in_place;
    bool absent_is_zero;
    int rank;
    int active_ranks;          ///< those that Missing::zero may stand in for
    bool device_jobs = false;  ///< whether a tensor that all its holders have on a device is reduced there
    Queue* queue = nullptr;    ///< set if any of the result belongs on this rank's device
  };

  /// Allocates the result's host tensors, and writes nothing. The request must last until finish().
  void prepare(const Request& request);
  /// Lets go of them, if there will be no build().
  void clear() { new_tensors_.clear(); }
  /// Returns whether all single numbers are finite. Of those that are not, only this rank can be found to be a source.
  bool build(Dict& output, Ledger& ledger, Findings& findings);
  /// The host's, then the device's.
  std::span<TensorJob> jobs() { return jobs_; }
  std::span<TensorJob> host_jobs() { return jobs().first(host_jobs_); }
  std::span<TensorJob> device_jobs() { return jobs().subspan(host_jobs_); }
  /// What this rank holds at a job's cell; null if nothing.
  const Held* held(std::uint32_t cell) const { return links_[cell].held; }
  /// Call once the jobs are done and the findings shared.
  void finish(const Tally& tally, Ledger& ledger, const Findings& findings);

 private:
  /// A cell's place in the input and in the output.
  struct Link {
    const Held* held;
    Value* value;
    DictStorage* fresh;  // a dict made here, to which children are appended
    Dict* dict;          // or the caller's
    List* list;
    std::size_t row;  // in the ledger
  };

  Value& place(const Cell& cell, const Link& link);
  void build_container(const Cell& cell, Link& link);
  bool build_number(const Cell& cell, const Link& link, double denominator, Findings& findings);
  Total total_of(const Cell& cell, double denominator) const;
  void build_tensor(const Cell& cell, const Link& link, double denominator);
  bool adds_zero(const Cell& cell) const;
  bool keeps_storage(const Link& link) const;
  void store_tensor(const Cell& cell, const Link& link, Tensor tensor);

  DeviceResults device_results_;
  const Request* request_ = nullptr;
  std::vector<Link> links_;
  std::vector<Tensor> new_tensors_;  // in the order in which build() takes them
  std::size_t next_new_tensor_ = 0;
  std::vector<TensorJob> jobs_;
  std::size_t host_jobs_ = 0;
  std::vector<std::pair<const std::byte*, const Tensor*>> strided_;  // results to copy back into the caller's views
  std::vector<const Cell*> tied_;
};

}  // namespace dictcomm::detail
