#include "runtime/collectives/reduce/all_reduce.hpp"

#include <algorithm>

#include "runtime/collectives/reduce/device_room.hpp"
#include "runtime/collectives/reduce/finish_numbers.hpp"
#include "runtime/collectives/reduce/rejections.hpp"

namespace dictcomm::detail {
namespace {

/// Gives every rank the findings of all.
void share_findings(Group& group, Findings& findings) {
  ByteWriter mine;
  for (const std::uint32_t field : findings.overflows) mine.put(std::array<std::int64_t, 2>{field, -1});
  for (const auto& [field, rank] : findings.non_finite_sources) mine.put(std::array<std::int64_t, 2>{field, rank});
  for (const ByteView theirs : group.share(mine.view())) {
    for (ByteReader reader(theirs); reader.left() != 0;) {
      const auto [field, rank] = reader.get<std::array<std::int64_t, 2>>();
      if (rank < 0) {
        findings.overflows.insert(static_cast<std::uint32_t>(field));
      } else {
        findings.non_finite_sources.emplace(field, rank);
      }
    }
  }
}

Flattener::Holders holders_in(const Outcome& outcome) {
  Flattener::Holders holders;
  for (const std::uint32_t field : outcome.order)
    holders[outcome.rows[field].slot->node->hash] = outcome.rows[field].counts.holders;
  return holders;
}

}  // namespace

Reducer::Reducer(const Group& group, Devices& devices)
    : devices_(devices),
      plans_(*keys_, !group.is_direct(), std::min<std::size_t>(group.settings().key_table_slots, SIZE_MAX / 4) * 4),
      flattener_(devices),
      tensors_(devices) {}

void Reducer::run(Call& call, const Dict& input, const ReduceOptions& options, Dict& output,
                  Contributions& contributions) {
  const StrictFloats strict;
  try {
    reduce(call, {input, options, call.group().settings(), &input == &output}, output,
           ContributionTable::attach(contributions, last_table_));
  } catch (...) {
    if (call.was_rejected()) flattener_.clear();  // otherwise a transfer may still be reading its copies
    builder_.clear();
    throw;
  }
}

void Reducer::reduce(Call& call, const Request& request, Dict& output, ContributionTable& table) {
  Group& group = call.group();
  Partial& total = agree(call, request);
  if (!total.is_regular) table.outcome = nullptr;  // so that its memory can serve for another
  const std::shared_ptr<Outcome>& settled = settle(call, total);
  Outcome& outcome = *settled;
  const Plan& plan = *total.plan;
  const Leaves& leaves = *leaves_;

  if (plan.has_conflict && (total.flags & Partial::kTies) != 0 && request.holders == nullptr) {
    // A tensor with several keys is reduced under one of them, which some rank that lacks the others may not have.
    const Flattener::Holders holders = holders_in(outcome);
    return reduce(call, {request.dict, request.options, request.limits, request.in_place, &holders}, output, table);
  }
  if (outcome.mismatch) reject_mismatch(call, plan, outcome, leaves);
  if (outcome.incomplete) reject_incomplete(call, outcome, leaves);
  if (outcome.bytes > request.limits.max_bytes || outcome.order.size() > request.limits.max_entries)
    reject_size(call, outcome);

  ResultBuilder::Request result{plan, outcome, leaves, output};
  total.own_numbers();  // a vote ends the life of the messages
  std::optional<Queue> queue =
      outcome.any_on_device ? prepare_device(call, request.options, total, result) : std::nullopt;
  if (queue) result.queue = &*queue;
  result.is_stream_ordered = request.options.stream_ordered && !devices_.is_in_background();
  // Eager tensors are small, and would not outlast a vote.
  call.find_room(total.is_eager() ? 0 : outcome.new_bytes, [&] { builder_.prepare(result); });
  const std::span<const Target> targets = builder_.build();

  Findings& findings = table.findings;
  findings.clear();
  bool are_shared = finish_numbers(outcome, total, targets, leaves, group.rank(), findings);
  if (!outcome.jobs.empty())
    are_shared &= tensors_.run(group, {result, total, merger_.parts(), targets}, builder_, findings);
  if (!are_shared) share_findings(group, findings);
  builder_.finish();
  flattener_.clear();
  if ((total.flags & Partial::kNewRules) != 0) rules_.warn_of_strays(call, request.options.rules, outcome);
  if (!findings.overflows.empty()) reject_overflow(call, outcome, leaves, *findings.overflows.begin());

  if (table.outcome != settled) table.outcome = settled;
  table.weight = total.weight;
  table.weights.clear();
  if (!total.is_regular && plan.has_means) table.weights = total.weights;
}

/// Gives the total of all ranks' messages.
inline Partial& Reducer::agree(Call& call, const Request& request) {
  Partial* total = exchange(call, request);
  if (total == nullptr) {
    negotiate(call, request);
    total = exchange(call, request);
  }
  if (total == nullptr) throw_corrupt("a rank's keys changed during the call");
  if (std::cmp_not_equal(total->ranks, call.group().size())) throw_corrupt("a message does not speak for its ranks");
  return *total;
}

/// Null if some rank has keys without slots.
Partial* Reducer::exchange(Call& call, const Request& request) {
  const bool absent_is_zero = request.options.missing == Missing::zero;
  ByteView own;
  int read_ahead = -1;
  const auto messages = call.open(
      [&](ByteWriter& message) {
        const std::size_t start = message.size();
        pack(call.group(), request, message);
        own = message.view().subspan(start);
      },
      [&](ByteView left, ByteView right, ByteWriter& out) { merger_.merge(left, right, absent_is_zero, out); },
      [&] {
        if (flattener_.definitions().size() == 0)
          merger_.read_ahead(read_ahead = call.group().rank(), own, absent_is_zero);
      });
  return merger_.run(messages, absent_is_zero, read_ahead);
}

inline void Reducer::pack(const Group& group, const Request& request, ByteWriter& message) {
  const ReduceOptions& options = request.options;
  Leaves& leaves = *(leaves_ = &flattener_.run(request, *keys_));
  if (flattener_.definitions().size() != 0) return message.put(Partial::kAnnouncement);
  // Merging along the tree needs the type to accumulate in, which for a mean of integers depends on all the weights.
  const std::size_t most_eager = leaves.any_on_device ? request.limits.eager_bytes : group.eager_bytes();
  const bool is_eager = leaves.tensor_bytes <= most_eager && (group.is_direct() || !leaves.any_integer_mean);
  if (leaves.any_on_device) devices_.ensure_spare(options.stream);
  if (!leaves.scattered.empty()) flattener_.read_elements(is_eager);
  if (options.non_finite != NonFinite::propagate) flattener_.find_non_finite();

  own_plan_ = &plans_.choose(leaves, is_eager ? most_eager : SIZE_MAX);
  const std::uint32_t flags = (is_eager ? 0 : Partial::kRendezvous) | (flattener_.has_ties() ? Partial::kTies : 0) |
                              (!options.rules.empty() && rules_.has_new(options.rules) ? Partial::kNewRules : 0);
  Partial::pack(*own_plan_, leaves, flags, options.missing == Missing::zero, message);
}

void Reducer::negotiate(Call& call, const Request& request) {
  Group& group = call.group();
  ++group.totals().negotiations;
  // The bound gives way to a dict that needs more, which would otherwise announce all its keys again and again.
  if (keys_->size() >= std::max<std::size_t>(group.settings().key_table_slots, 2 * slots_needed_)) {
    keys_ = std::make_shared<KeyTable>();
    plans_.reset(*keys_);
    flattener_.forget_keys();
    flattener_.run(request, *keys_);
  }
  const bool afresh = keys_->size() == 0;
  const auto announce = [this](ByteWriter& message) { message.append(flattener_.definitions()); };
  ByteView previous;
  for (const ByteView definitions : call.open(announce, KeyTable::merge_definitions)) {
    if (text_of(std::exchange(previous, definitions)) == text_of(definitions)) continue;
    keys_->define(definitions, group.settings().max_depth);
  }
  if (afresh) slots_needed_ = keys_->size();
}

/// Finds the outcome, and lets the cache of plans learn from it. That depends only on what all ranks know.
inline const std::shared_ptr<Outcome>& Reducer::settle(Call& call, Partial& total) {
  Plan& plan = *total.plan;
  if (&plan != own_plan_) plans_.move(*leaves_, plan);
  const Outcome::Terms terms{call.identity().kind == CallKind::all_reduce_in_place, call.identity().missing,
                             static_cast<std::uint32_t>(call.active_ranks()), (total.flags & Partial::kWeighted) != 0,
                             total.packed_bytes()};
  const std::shared_ptr<Outcome>& outcome = Outcome::of(total, terms, keys_);
  if (plan.has_conflict) return outcome;
  plans_.adopt(plan);
  if ((total.flags & Partial::kUnited) != 0) {
    plans_.supersede_parts_of(plan);
  } else if (outcome->is_uniform_part) {
    // With a plan of their own, these keys need no bitmap.
    Slots part;
    for (std::size_t entry = 0; entry < plan.slots.size(); ++entry) {
      if (total.firsts[entry] != Plan::kNone) part.push_back(plan.slots[entry]);
    }
    if (Plan& smaller = plans_.find_or_draft(part); smaller.number == 0) plans_.adopt(smaller);
  }
  return outcome;
}

/// Chooses where tensors are reduced: those that are not eager, on the devices if all ranks have one. Gives a queue
/// with all the memory for this rank's part, if it has any there.
std::optional<Queue> Reducer::prepare_device(Call& call, const ReduceOptions& options, Partial& total,
                                             ResultBuilder::Request& result) {
  std::optional<Queue> queue;
  const auto reserve = [&] {
    const DeviceRoom room = measure_room(result, call.group(), tensors_.device_steps(), devices_);
    if (room.is_needed)
      queue.emplace(devices_.queue(options.stream, options.allocator)).reserve(room.results, room.scratch);
  };
  if (total.is_eager() && spare_suffices(result.outcome, total.ranks)) {
    try {
      reserve();
    } catch (const Error& error) {
      if (!error.recoverable() || !queue) throw;
      queue->reserve_results(devices_.take_spare());
    }
    return queue;
  }
  if (total.is_eager()) {
    merger_.keep_elements();
  } else {
    const DeviceLink* link = devices_.link(call, options.stream);
    result.device_jobs = link == nullptr || link->all_have_devices();
  }
  call.vote([&] {
    flattener_.download([&](std::size_t position) {
      return !result.outcome.rows[leaves_->fields[position]].is_device_job(result.device_jobs);
    });
    reserve();
  });
  return queue;
}

}  // namespace dictcomm::detail
