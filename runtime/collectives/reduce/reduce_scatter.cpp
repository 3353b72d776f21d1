#include "runtime/collectives/reduce/reduce_scatter.hpp"

#include <algorithm>

namespace dictcomm::detail {
namespace {

/// What a subtree gives of a segment.
std::size_t input_bytes(const Step& step, std::size_t subtree, const Segment& segment) {
  const TensorJob& job = *segment.job;
  if (!job.has_contributor(step.bounds[subtree], step.bounds[subtree + 1])) return 0;
  return segment.count * (step.is_rank(subtree) ? item_size(job.recipe.input) : job.kernels->wide_size);
}

std::size_t with_part(std::size_t message, std::size_t part) {
  return part != 0 ? round_up(message, kElementAlignment) + part : message;
}

/// Takes a part off the front.
const std::byte* take_part(ByteView& message, std::size_t part) {
  return std::exchange(message, message.subspan(std::min(round_up(part, kElementAlignment), message.size()))).data();
}

}  // namespace

const ReduceSchedule& ReduceScatter::schedule(const Group& group) {
  return schedule_
             ? *schedule_
             : schedule_.emplace(group.hosts(), group.rank(), group.size(), std::min(group.radix(), most_subtrees_));
}

std::size_t ReduceScatter::room(const Group& group, std::size_t slab_bytes) {
  const ReduceSchedule& steps = schedule(group);
  return (steps.last_owned().of(slab_bytes) - steps.first_owned().of(slab_bytes)) * (steps.is_flat() ? 1 : 2);
}

std::size_t ReduceScatter::slab_bytes(const Group& group, std::span<const TensorJob> jobs,
                                      const ChunkMover::Traits& traits) {
  std::size_t cost = 0;
  for (const TensorJob& job : jobs) cost += SlabCutter::cost(job.recipe, job.count, schedule(group));
  return SlabCutter::slab_bytes_for(cost, group.size(), traits.smallest_chunk, traits.largest_chunk);
}

void ReduceScatter::run(const Group& group, std::span<const TensorJob> jobs, ChunkMover& mover,
                        const ChunkMover::Traits& traits) {
  const ReduceSchedule& steps = schedule(group);
  me_ = group.rank();
  mover_ = &mover;
  slab_bytes_ = slab_bytes(group, jobs, traits);
  first_owned_ = steps.first_owned().of(slab_bytes_);
  const std::size_t owned_bytes = steps.last_owned().of(slab_bytes_) - first_owned_;
  slabs_.resize(traits.overlaps_slabs ? steps.rounds() : 1);

  SlabCutter cutter(jobs, steps, slab_bytes_);
  const auto slab = [this](std::size_t number) -> Slab& { return slabs_[number % slabs_.size()]; };
  for (std::size_t oldest = 0, next = 0; oldest < next || !cutter.is_done();) {
    if (!cutter.is_done() && next - oldest < slabs_.size()) {
      Slab& fresh = slab(next);
      cutter.cut(fresh.segments);
      fresh.round = 0;
      if (next++ < slabs_.size()) {
        fresh.partials = steps.is_flat() ? nullptr : mover.allocate(owned_bytes);
        fresh.results = steps.is_flat() && traits.folds_in_place ? nullptr : mover.allocate(owned_bytes);
      }
    }
    mover.begin();
    task_count_ = 0;
    for (std::size_t number = oldest; number < next; ++slab(number++).round) post(slab(number));
    mover.wait();
    for (Task& task : std::span(tasks_).first(task_count_)) task.is_results ? store(task) : fold(task);
    if (slab(oldest).round == steps.rounds()) ++oldest;
  }
  mover.finish();
}

/// Calls `visit(whole, part)` for each of the slab's segments that has a part in the chunk.
template <class Visit>
void ReduceScatter::for_each_segment(const Slab& slab, const Chunk& chunk, Visit visit) const {
  const std::size_t from = chunk.from.of(slab_bytes_);
  const std::size_t to = chunk.to.of(slab_bytes_);
  auto segment = std::ranges::upper_bound(slab.segments, from, {}, &Segment::end);
  for (; from != to && segment != slab.segments.end() && segment->offset < to; ++segment)
    visit(*segment, segment->within(from, to));
}

/// Where a part's elements of this size lie in a buffer for all that this rank owns.
std::byte* ReduceScatter::place_in(std::byte* owned, const Segment& whole, const Segment& part,
                                   std::size_t item) const {
  const std::size_t start = std::max(whole.offset, first_owned_);
  return owned + (start - first_owned_) + (part.offset - start) / part.cost * item;
}

/// Of a part that this rank owns in some step.
std::byte* ReduceScatter::results_of(const Slab& slab, const Segment& whole, const Segment& part) const {
  if (slab.results == nullptr) return part.output();
  return place_in(slab.results, whole, part, item_size(part.job->recipe.output));
}

const std::byte* ReduceScatter::own_input(const Slab& slab, const Step& step, const Segment& whole,
                                          const Segment& part) const {
  return step.is_rank(step.own) ? part.input() : place_in(slab.partials, whole, part, part.job->kernels->wide_size);
}

/// A task's messages keep their addresses when more tasks are added.
ReduceScatter::Task& ReduceScatter::add_task(const Slab& slab, const Step& step, const Chunk& chunk, bool is_results) {
  if (task_count_ == tasks_.size()) tasks_.emplace_back();
  Task& task = tasks_[task_count_++];
  task = {&slab, &step, &chunk, is_results, std::move(task.messages)};
  task.messages.assign(is_results ? 1 : chunk.holders.size(), {});
  return task;
}

/// All ranks list slabs and chunks in the same order, so each pair's messages match.
void ReduceScatter::post(const Slab& slab) {
  for (const Step& step : schedule_->steps()) {
    const int after_results = slab.round - schedule_->results_round(step);
    if (slab.round == schedule_->inputs_round(step)) {
      for (const Chunk& chunk : step.chunks) post_inputs(slab, step, chunk);
    } else if (after_results == 0 || after_results == 1) {
      for (const Chunk& chunk : step.chunks) post_results(slab, step, chunk, after_results == 1);
    }
  }
}

void ReduceScatter::post_inputs(const Slab& slab, const Step& step, const Chunk& chunk) {
  if (chunk.owner != me_) {
    parts_.clear();
    for_each_segment(slab, chunk, [&](const Segment& whole, const Segment& part) {
      if (const std::size_t bytes = input_bytes(step, step.own, part); bytes != 0)
        parts_.emplace_back(own_input(slab, step, whole, part), bytes);
    });
    if (!parts_.empty()) mover_->send(chunk.owner, parts_);
    return;
  }
  Task& task = add_task(slab, step, chunk, false);
  for (std::size_t subtree = 0; subtree < chunk.holders.size(); ++subtree) {
    if (chunk.holders[subtree] == me_) continue;
    std::size_t size = 0;
    for_each_segment(slab, chunk, [&](const Segment& /*whole*/, const Segment& part) {
      size = with_part(size, input_bytes(step, subtree, part));
    });
    if (size != 0) mover_->fetch(chunk.holders[subtree], size, task.messages[subtree]);
  }
}

void ReduceScatter::fold(Task& task) {
  const Slab& slab = *task.slab;
  const Step& step = *task.step;
  inputs_.resize(task.messages.size());
  for_each_segment(slab, *task.chunk, [&](const Segment& whole, const Segment& part) {
    if (!part.job->has_contributor(step.bounds.front(), step.bounds.back())) return;
    for (std::size_t subtree = 0; subtree < inputs_.size(); ++subtree) {
      const std::size_t bytes = input_bytes(step, subtree, part);
      inputs_[subtree] = bytes == 0                            ? nullptr
                         : task.chunk->holders[subtree] == me_ ? own_input(slab, step, whole, part)
                                                               : take_part(task.messages[subtree], bytes);
    }
    std::byte* const output = step.depth == 0 ? results_of(slab, whole, part)
                                              : place_in(slab.partials, whole, part, part.job->kernels->wide_size);
    mover_->fold({part, step, inputs_, output, schedule_->is_flat()});
  });
}

void ReduceScatter::post_results(const Slab& slab, const Step& step, const Chunk& chunk, bool is_relay_round) {
  const bool is_owner = chunk.owner == me_;
  const bool is_last = step.is_rank(step.own);  // for this rank
  if (is_owner != is_relay_round && !chunk.targets.empty()) {
    parts_.clear();
    for_each_segment(slab, chunk, [&](const Segment& whole, const Segment& part) {
      parts_.emplace_back(!is_owner && is_last ? part.output() : results_of(slab, whole, part), part.output_bytes());
    });
    for (std::size_t i = 0; !parts_.empty() && i < chunk.targets.size(); ++i) mover_->send(chunk.targets[i], parts_);
  }
  if (is_owner) {
    if (!is_relay_round && is_last && slab.results != nullptr) add_task(slab, step, chunk, true);
  } else if ((chunk.source != chunk.owner) == is_relay_round) {
    std::size_t size = 0;
    for_each_segment(slab, chunk, [&](const Segment& /*whole*/, const Segment& part) {
      size = with_part(size, part.output_bytes());
    });
    if (size != 0) mover_->fetch(chunk.source, size, add_task(slab, step, chunk, true).messages[0]);
  }
}

/// Results reach the output in the rank's last step alone, where each element comes once.
void ReduceScatter::store(const Task& task) {
  const Slab& slab = *task.slab;
  const bool is_last = task.step->is_rank(task.step->own);
  ByteView message = task.messages[0];
  for_each_segment(slab, *task.chunk, [&](const Segment& whole, const Segment& part) {
    const std::byte* const results =
        task.chunk->owner == me_ ? results_of(slab, whole, part) : take_part(message, part.output_bytes());
    if (is_last && !schedule_->is_flat() && part.job->may_be_source(me_)) mover_->trace(part, results);
    mover_->copy(results, is_last ? part.output() : results_of(slab, whole, part), part.output_bytes());
  });
}

}  // namespace dictcomm::detail
