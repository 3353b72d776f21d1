#pragma once
#include <vector>

#include "runtime/collectives/reduce/tensor_job.hpp"
#include "runtime/device/tensor_moves.hpp"

namespace dictcomm::detail {

/// The parts of a reduction's result that end up on the device. They are collected while the result is built, so that
/// each kind costs one allocation, copy or kernel, however many keys there are.
class DeviceResults {
 public:
  /// A tensor to reduce on the device.
  struct Job {
    TensorJob job;      ///< without input and output
    const Tensor* own;  ///< this rank's, if it contributes or is reduced in place
    bool contributes;
    Tensor* fresh;  ///< to be replaced by the result, unless that goes into `own`
    const Shape* shape;
  };

  void clear();
  void add_job(const Job& job) { jobs_.push_back(job); }
  /// A host tensor in the result that is to move to the device once it is filled.
  void upload_later(Value& value) { uploads_.push_back(&value); }
  /// Host elements that are to go into one of the caller's device tensors once they are filled.
  void write_back_later(const std::byte* elements, const Tensor& tensor) {
    write_backs_.emplace_back(elements, &tensor);
  }

  /// Gives the jobs contiguous inputs and outputs, and appends them.
  void append_jobs(Queue& queue, std::vector<TensorJob>& jobs);
  /// Call once all jobs are done. The result is complete on return, or with `is_stream_ordered` after the stream's
  /// work.
  void finish(Queue& queue, bool is_stream_ordered);

 private:
  std::vector<Job> jobs_;
  std::vector<Value*> uploads_;
  std::vector<WriteBack> write_backs_;
  std::vector<Tensor> contiguous_;  // of each job that has its own tensor
};

}  // namespace dictcomm::detail
