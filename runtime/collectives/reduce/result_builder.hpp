#pragma once
#include <span>
#include <utility>
#include <vector>

#include "runtime/collectives/reduce/device_results.hpp"
#include "runtime/collectives/reduce/outcome.hpp"
#include "serialization/dict_storage.hpp"

namespace dictcomm::detail {

/// Gives the result its structure, and tells where each field's elements are to go.
class ResultBuilder {
 public:
  struct Request {
    const Plan& plan;
    Outcome& outcome;
    const Leaves& leaves;
    Dict& output;
    bool device_jobs = false;        ///< whether a tensor that all its holders have on a device is reduced there
    Queue* queue = nullptr;          ///< set if any of the result belongs on this rank's device
    bool is_stream_ordered = false;  ///< whether finish() need not wait for the copies to there
  };

  /// Allocates the result's host tensors, and writes nothing. The request must last until finish().
  void prepare(const Request& request);
  /// Lets go of them, if there will be no build().
  void clear() { new_tensors_.clear(); }
  /// One target for each field, which is empty if no rank contributes, or if the device has the job.
  std::span<const Target> build();
  void append_device_jobs(std::vector<TensorJob>& jobs) {
    if (request_->queue != nullptr) device_results_.append_jobs(*request_->queue, jobs);
  }
  /// Call once the targets have been written.
  void finish();

 private:
  enum class Way {
    recycled,     // an earlier result that its user has dropped
    own_storage,  // in place, where there are only this rank's tensors to write to
    built
  };
  /// A field's place in the output.
  struct Link {
    Value* value = nullptr;
    DictStorage* fresh = nullptr;  // a dict made here, to which children are appended
    Dict* dict = nullptr;          // or the caller's
    List* list = nullptr;
  };
  using Row = Outcome::Row;

  const Leaf* own(std::uint32_t field) const;
  bool keeps_storage(std::uint32_t field) const;
  Value& place(std::uint32_t field, const Row& row);
  Target build_field(std::uint32_t field, Value& value);
  void build_container(std::uint32_t field, const Row& row);
  Target build_number(std::uint32_t field, const Row& row);
  Target build_tensor(std::uint32_t field, const Row& row);
  std::byte* use_own_tensor(std::uint32_t field);
  std::byte* store_tensor(std::uint32_t field, const Row& row, Tensor tensor);
  void make_recyclable();

  const Request* request_ = nullptr;
  Way way_ = Way::built;
  DeviceResults device_results_;
  std::vector<Link> links_;  // the top level's, and then each field's
  std::vector<Target> targets_;
  std::vector<Tensor> new_tensors_;  // in the order in which build() takes them
  std::size_t next_new_tensor_ = 0;
  std::vector<std::pair<const std::byte*, const Tensor*>> strided_;  // results to copy back into the caller's views
  std::vector<std::uint32_t> tied_;
};

}  // namespace dictcomm::detail
