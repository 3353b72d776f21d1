#include "runtime/collectives/reduce/tensor_reducer.hpp"

#include <algorithm>

#include "runtime/collectives/reduce/device_mover.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kLookAheadBytes = 2048;

/// Calls `copy(field, offset, bytes)` for each tensor of a job that has several, with elements of this type.
template <class Copy>
void for_each_packed(const TensorJob& job, DType dtype, Copy copy) {
  const std::size_t item = item_size(dtype);
  const std::size_t* const starts = job.starts;
  for (std::uint32_t i = 0, end = job.fields; i < end; ++i)
    copy(job.field + i, (starts[i] - starts[0]) * item, (starts[i + 1] - starts[i]) * item);
}

}  // namespace

bool TensorReducer::run(Group& group, const Request& request, ResultBuilder& builder, Findings& findings) {
  const Partial& total = request.total;
  add_host_jobs(request);
  const std::size_t on_host = jobs_.size();
  builder.append_device_jobs(jobs_);
  for (TensorJob& job : jobs_) job.denominator = job.recipe.op == Op::mean ? total.weight_of(job.field) : 1;

  if (total.is_eager() && !group.is_direct()) {
    bool finite = true;
    for (const TensorJob& job : jobs_)
      finite &= finish_elements(job, total.elements + total.plan->fields[job.field].offset, group.rank(), findings);
    return finite;
  }
  find_weights(group, request);
  if (total.is_eager()) {
    reduce_eager(request, group.rank(), findings);
  } else {
    if (on_host != 0)
      host_steps_.run(group, std::span(jobs_).first(on_host), host_mover_, host_mover_.start(group, findings));
    if (on_host != jobs_.size())
      reduce_on_device(group, device_steps_, devices_.link(), *request.result.queue, std::span(jobs_).subspan(on_host),
                       findings);
  }
  unpack(request);
  return total.is_eager();
}

void TensorReducer::add_host_jobs(const Request& request) {
  const Outcome& outcome = request.result.outcome;
  const Leaves& leaves = request.result.leaves;
  const bool all_count = request.total.is_regular;
  jobs_.clear();
  packed_.release();
  for (const TensorJob& planned : outcome.jobs) {
    if (request.result.device_jobs && outcome.rows[planned.field].is_device_job(true)) continue;
    TensorJob& job = jobs_.emplace_back(planned);
    if (job.fields == 1) {
      const Leaf* own = leaves.at(job.field);
      if (all_count || (own != nullptr && leaves.contributes(*own)))
        job.input = static_cast<const std::byte*>(own->elements);
      job.output = static_cast<std::byte*>(request.targets[job.field].elements);
      continue;
    }
    job.output = packed_.take(job.count * item_size(job.recipe.output));
    if (request.total.is_eager()) continue;  // they are packed in the messages
    std::byte* const input =
        job.recipe.input == job.recipe.output ? job.output : packed_.take(job.count * item_size(job.recipe.input));
    job.input = input;
    for_each_packed(job, job.recipe.input, [&](std::uint32_t field, std::size_t offset, std::size_t bytes) {
      std::memcpy(input + offset, leaves.at(field)->elements, bytes);
    });
  }
}

void TensorReducer::unpack(const Request& request) const {
  for (const TensorJob& job : jobs_) {
    if (job.fields == 1) continue;
    for_each_packed(job, job.recipe.output, [&](std::uint32_t field, std::size_t offset, std::size_t bytes) {
      std::memcpy(request.targets[field].elements, job.output + offset, bytes);
    });
  }
}

/// Sets each job's weights. Those in which every rank counts once share a row of ones.
void TensorReducer::find_weights(Group& group, const Request& request) {
  const auto size = static_cast<std::size_t>(group.size());
  const Outcome& outcome = request.result.outcome;
  const bool all_even = request.total.is_regular && !outcome.terms.is_weighted;
  uneven_.clear();
  for (TensorJob& job : jobs_) {
    const Counts& counts = outcome.rows[job.field].counts;
    if (!all_even && (counts.contributors != size || counts.weighted != 0)) uneven_.push_back(&job);
  }
  weights_.assign((1 + uneven_.size()) * size, 1);
  for (TensorJob& job : jobs_) job.weights = weights_.data();
  if (uneven_.empty()) return;

  const auto factor = [](const TensorJob& job, double weight) { return job.recipe.op == Op::mean ? weight : 1; };
  std::vector<ByteReader> shared;
  if (!group.is_direct()) {  // a merged message no longer says who gave what
    const Leaves& leaves = request.result.leaves;
    ByteWriter mine;
    for (const TensorJob* job : uneven_)
      mine.put(job->input != nullptr ? factor(*job, leaves.weights[leaves.at(job->field)->weight]) : 0);
    for (const ByteView theirs : group.share(mine.view())) shared.emplace_back(theirs);
  }
  double* row = weights_.data();
  for (TensorJob* job : uneven_) {
    job->weights = row += size;
    for (std::size_t rank = 0; rank < size; ++rank) {
      if (group.is_direct()) {
        const Partial& part = request.parts[rank];
        row[rank] = part.contributes(job->field) ? factor(*job, part.weight_of(job->field)) : 0;
      } else {
        row[rank] = shared[rank].get<double>();
      }
    }
    if (std::all_of(row, row + size, [](double weight) { return weight == 0; }))
      throw_corrupt("a tensor has contributors but no weights");
  }
}

void TensorReducer::reduce_eager(const Request& request, int rank, Findings& findings) const {
  const Plan& plan = *request.total.plan;
  const std::size_t size = request.parts.size();
  const std::byte* inputs[kMaxDirectRanks];
  for (const TensorJob& job : jobs_) {
    const std::size_t offset = plan.fields[job.field].offset;
    // The processor's own prefetching does not get going within a short tensor.
    const std::size_t bytes = std::min(job.count * item_size(job.recipe.input), kLookAheadBytes);
    const std::size_t end = std::min(offset + kLookAheadBytes + bytes, plan.element_bytes);
    for (std::size_t other = 0; other < size; ++other) {
      const std::byte* const elements = request.parts[other].elements;
      inputs[other] = elements + offset;
      for (std::size_t at = offset + kLookAheadBytes; std::cmp_not_equal(other, rank) && at < end; at += 64)
        __builtin_prefetch(elements + at);
    }
    if (job.input != nullptr) inputs[rank] = job.input;
    reduce_elements(job, {inputs, size}, 0, job.count, job.output, findings);
  }
}

}  // namespace dictcomm::detail
