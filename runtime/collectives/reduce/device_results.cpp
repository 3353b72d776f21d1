#include "runtime/collectives/reduce/device_results.hpp"

#include "base/buffer_pool.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {

void DeviceResults::clear() {
  jobs_.clear();
  uploads_.clear();
  write_backs_.clear();
  contiguous_.clear();
}

void DeviceResults::append_jobs(Queue& queue, std::vector<TensorJob>& jobs) {
  if (jobs_.empty()) return;
  const auto padded_size = [](const Job& job) {
    return round_up(job.job.count * item_size(job.job.recipe.output), kAlignment);
  };
  std::vector<const Tensor*> own;
  std::size_t fresh_bytes = 0;
  for (const Job& job : jobs_) {
    if (job.own != nullptr) own.push_back(job.own);
    if (job.fresh != nullptr) fresh_bytes += padded_size(job);
  }
  contiguous_ = contiguous_on_device(queue, own);
  const Memory fresh = fresh_bytes != 0 ? queue.result(fresh_bytes) : nullptr;
  std::byte* next_fresh = fresh.get();
  auto next_own = contiguous_.begin();
  for (const Job& job : jobs_) {
    std::byte* elements = job.own != nullptr ? data_of(*next_own++) : nullptr;
    TensorJob& added = jobs.emplace_back(job.job);
    added.input = job.contributes ? elements : nullptr;
    added.output = job.fresh != nullptr ? std::exchange(next_fresh, next_fresh + padded_size(job)) : elements;
    if (job.fresh != nullptr)
      *job.fresh = Tensor::view(added.output, added.recipe.output, *job.shape, {}, queue.gpu().device(), fresh);
  }
}

void DeviceResults::finish(Queue& queue, bool is_stream_ordered) {
  if (is_stream_ordered) queue.stop_waiting();
  for (std::size_t i = 0, next_own = 0; i < jobs_.size(); ++i) {
    const Job& job = jobs_[i];
    if (job.own == nullptr) continue;
    const Tensor& reduced = contiguous_[next_own++];
    if (job.fresh == nullptr && !job.own->is_contiguous()) queue.unpack(data_of(reduced), strided(*job.own));
  }
  write_back(queue, write_backs_);
  relocate(queue, uploads_, queue.gpu().device());
  queue.finish();
  clear();
}

}  // namespace dictcomm::detail
