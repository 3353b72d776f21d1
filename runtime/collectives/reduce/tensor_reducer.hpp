#pragma once
#include <span>
#include <vector>

#include "base/scratch.hpp"
#include "runtime/collectives/reduce/host_mover.hpp"
#include "runtime/collectives/reduce/merge.hpp"
#include "runtime/collectives/reduce/reduce_scatter.hpp"
#include "runtime/collectives/reduce/result_builder.hpp"
#include "runtime/device/devices.hpp"

namespace dictcomm::detail {

/// Runs an outcome's jobs: on the elements that came with the messages, or else in rounds of their own.
class TensorReducer {
 public:
  struct Request {
    const ResultBuilder::Request& result;
    const Partial& total;
    std::span<const Partial> parts;  ///< each rank's, after a direct exchange
    std::span<const Target> targets;
  };

  explicit TensorReducer(Devices& devices) : devices_(devices) {}

  /// Returns whether all ranks already have the same findings.
  bool run(Group& group, const Request& request, ResultBuilder& builder, Findings& findings);
  ReduceScatter& device_steps() { return device_steps_; }

 private:
  void add_host_jobs(const Request& request);
  void unpack(const Request& request) const;
  void find_weights(Group& group, const Request& request);
  void reduce_eager(const Request& request, int rank, Findings& findings) const;

  Devices& devices_;
  ReduceScatter host_steps_;
  ReduceScatter device_steps_{ReduceTask::kMaxOperands};
  HostMover host_mover_;
  std::vector<TensorJob> jobs_;     // the host's, then the device's
  std::vector<TensorJob*> uneven_;  // those in which not every rank counts once
  std::vector<double> weights_;
  Scratch packed_;
};

}  // namespace dictcomm::detail
