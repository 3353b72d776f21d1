#include "runtime/collectives/reduce/all_reduce.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/rank_list.hpp"
#include "runtime/collectives/reduce/device_reduce.hpp"
#include "runtime/collectives/reduce/device_room.hpp"
#include "runtime/collectives/reduce/ledger.hpp"
#include "serialization/describe.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

constexpr const char* kTied = "the same tensor as ";

/// Gives every rank the findings of all.
void vote(Group& group, Findings& findings) {
  ByteWriter mine;
  for (const std::uint32_t cell : findings.overflows) mine.put(std::array<std::int64_t, 2>{cell, -1});
  for (const auto& [cell, rank] : findings.non_finite_sources) mine.put(std::array<std::int64_t, 2>{cell, rank});
  for (const ByteView theirs : group.share(mine.view())) {
    for (ByteReader reader(theirs); reader.left() != 0;) {
      const auto [cell, rank] = reader.get<std::array<std::int64_t, 2>>();
      if (rank < 0) {
        findings.overflows.insert(static_cast<std::uint32_t>(cell));
      } else {
        findings.non_finite_sources.emplace(cell, rank);
      }
    }
  }
}

std::string path_text(const Cell& cell) { return describe(cell.node->path()); }

bool holds(const Held* held) { return held != nullptr && held->slot->form.category() != Category::null; }

}  // namespace

void Reducer::run(Call& call, const Dict& input, const ReduceOptions& options, Dict& output,
                  Contributions& contributions) {
  Group& group = call.group();
  const StrictFloats strict;
  const bool in_place = &input == &output;
  const Survey::Request mine{input, options, group.settings(), in_place, group.is_direct(), group.eager_bytes()};
  Ledger& ledger = ledgers_.attach(contributions);
  try {
    reduce(call, mine, output, ledger);
  } catch (...) {
    if (call.was_rejected()) survey_.clear();  // otherwise a transfer may still be reading its copies
    builder_.clear();
    throw;
  }
}

void Reducer::reduce(Call& call, const Survey::Request& mine, Dict& output, Ledger& ledger) {
  if (attempt(call, mine, output, ledger)) return;
  negotiate(call, mine);
  if (!attempt(call, mine, output, ledger)) throw_corrupt("a rank's keys changed during the call");
}

/// False if some rank has keys without ids.
bool Reducer::attempt(Call& call, const Survey::Request& mine, Dict& output, Ledger& ledger) {
  Group& group = call.group();
  const ReduceOptions& options = mine.options;
  const bool absent_is_zero = options.missing == Missing::zero;
  bool is_shortcut = false;
  const auto messages = call.open(
      [&](ByteWriter& message) {
        is_shortcut = group.is_direct() && mine.dict.size() <= mine.limits.max_entries / kMaxDirectRanks &&
                      (mine.in_place ? uniform_.write_note(mine.dict, options, group, *table_, message)
                                     : flat_.write_note(mine.dict, options, *table_, message));
        if (!is_shortcut) write_survey(mine, message);
      },
      [&](ByteView left, ByteView right, ByteWriter& out) {
        tally_.read(*table_, std::array{left, right}, absent_is_zero);
        tally_.write_merged(out);
      },
      [&] {
        if (is_shortcut && !mine.in_place) flat_.guess(output, ledger);
      });
  if (ledger.table != table_) ledger.table = table_;
  if (is_shortcut) {
    if (mine.in_place ? finish_uniform(group, messages, ledger)
                      : flat_.finish(messages, options, *table_, output, ledger))
      return true;
    ByteWriter same_note;
    write_survey(mine, same_note);
  }
  tally_.read(*table_, messages, absent_is_zero);
  if ((tally_.flags() & NoteHead::kNewKeys) != 0) return false;
  if (mine.in_place && mine.holders == nullptr && (tally_.flags() & NoteHead::kTies) != 0 && types_differ()) {
    reduce_with_other_ties(call, mine, output, ledger);
  } else {
    finish_generally(call, messages, mine, output, ledger);
  }
  return true;
}

bool Reducer::types_differ() const {
  return std::ranges::any_of(tally_.order(), [this](std::uint32_t position) {
    return (tally_.cell(position).facts.flags & Facts::kTypesDiffer) != 0;
  });
}

/// A tensor with several keys is reduced under one of them, which some rank that lacks the others may not have.
void Reducer::reduce_with_other_ties(Call& call, Survey::Request mine, Dict& output, Ledger& ledger) {
  Survey::Holders holders;
  for (const std::uint32_t position : tally_.order())
    holders[tally_.cell(position).node->hash] = tally_.cell(position).facts.holders;
  mine.holders = &holders;
  reduce(call, mine, output, ledger);
}

/// Other ranks may be in finish_generally(), so this takes the rounds that it would.
bool Reducer::finish_uniform(Group& group, std::span<const ByteView> messages, Ledger& ledger) {
  if (!uniform_.accepts(messages, group.rank())) return false;
  Findings findings;
  if (!uniform_.reduce(group, messages, reduce_scatter_, findings)) vote(group, findings);
  uniform_.record(findings, group.size(), ledger);
  return true;
}

void Reducer::finish_generally(Call& call, std::span<const ByteView> messages, const Survey::Request& mine,
                               Dict& output, Ledger& ledger) {
  Group& group = call.group();
  const ReduceOptions& options = mine.options;
  const bool in_place = mine.in_place;
  const bool absent_is_zero = options.missing == Missing::zero;
  tally_.check_stage(group.is_direct());
  const auto [any_on_device, new_bytes] = check(call, options);
  ResultBuilder::Request request{tally_, survey_.held(), in_place, absent_is_zero, group.rank(), call.active_ranks()};
  std::optional<Queue> queue = any_on_device ? prepare_device(call, messages, options, request) : std::nullopt;
  if (queue) request.queue = &*queue;

  // Tensors that rode are small, and would not outlast a vote.
  call.find_room((tally_.flags() & NoteHead::kTensorsFollow) != 0 ? new_bytes : 0, [&] { builder_.prepare(request); });
  Findings findings;
  const bool numbers_finite = builder_.build(output, ledger, findings);
  const bool findings_shared = builder_.jobs().empty() || reduce_tensors(group, request.queue, findings);
  if (!numbers_finite || !findings_shared) vote(group, findings);
  builder_.finish(tally_, ledger, findings);
  survey_.clear();
  if ((tally_.flags() & NoteHead::kNewRules) != 0) rules_.warn_of_strays(call, options.rules, tally_);

  if (!findings.overflows.empty()) {
    const Cell& cell = tally_.cell(*findings.overflows.begin());
    const std::vector<int> ranks = members(call.poll(holds(held_at(cell)) ? "holds" : ""));
    call.reject(Errc::overflow,
                fmt::format("the {} of {} over {} does not fit {}", name(cell.slot->form.op()), path_text(cell),
                            rank_list(ranks),
                            in_place ? "its type; use all_reduce or a wider type" : "a 64-bit integer; use a float"),
                ranks);
  }
}

void Reducer::write_survey(const Survey::Request& request, ByteWriter& message) {
  survey_.run(request, *table_);
  survey_.write_note(message, rules_.has_new(request.options.rules) ? NoteHead::kNewRules : 0);
}

void Reducer::negotiate(Call& call, const Survey::Request& request) {
  Group& group = call.group();
  ++group.totals().negotiations;
  // The bound gives way to a dict that needs more, which would otherwise announce all its keys again and again.
  if (table_->size() >= std::max<std::size_t>(group.settings().key_table_slots, 2 * slots_needed_)) {
    table_ = std::make_shared<KeyTable>();
    flat_.forget_keys();
    uniform_.forget_keys();
    survey_.run(request, *table_);
  }
  const bool afresh = table_->size() == 0;
  const auto announce = [this](ByteWriter& message) { message.append(survey_.definitions()); };
  ByteView previous;
  for (const ByteView definitions : call.open(announce, KeyTable::merge_definitions)) {
    if (text_of(std::exchange(previous, definitions)) == text_of(definitions)) continue;
    table_->define(definitions, group.settings().max_depth);
  }
  if (afresh) slots_needed_ = table_->size();
}

Reducer::Needs Reducer::check(Call& call, const ReduceOptions& options) const {
  const bool in_place = call.identity().kind == CallKind::all_reduce_in_place;
  const bool needs_all = options.missing ? *options.missing == Missing::error : in_place;
  const bool skipped_is_absent = options.missing.has_value();
  const auto size = static_cast<std::uint32_t>(call.active_ranks());
  const Cell* incomplete = nullptr;
  std::uint64_t bytes = 0;
  Needs needs;
  for (const std::uint32_t position : tally_.order()) {
    const Cell& cell = tally_.cell(position);
    const Facts& facts = cell.facts;
    const Form& form = cell.slot->form;
    if ((facts.flags & (Facts::kTypesDiffer | Facts::kOpsDiffer)) != 0 ||
        (in_place && mixes_floats_into_integers(cell))) {
      reject_mismatch(call, cell);
    }
    if (needs_all && incomplete == nullptr && facts.holders - (skipped_is_absent ? facts.skipped : 0) != size)
      incomplete = &cell;
    needs.any_on_device |= (facts.flags & Facts::kOnDevice) != 0;
    if (form.category() == Category::tensor) {
      const DType output = recipe_for(form.dtype(), form.op(), false, in_place).output;
      const std::uint64_t more = std::min(form.extent * item_size(output), UINT64_MAX - bytes);
      bytes += more;
      if (!in_place || std::cmp_not_equal(facts.holders, call.group().size())) needs.new_bytes += more;
    }
  }
  if (incomplete != nullptr) {
    const Held* held = held_at(*incomplete);
    const bool skipped = holds(held) && skipped_is_absent && held->role == Role::skipped;
    const std::vector<int> ranks = members(call.poll((!holds(held) || skipped) && !call.has_joined() ? "lacks" : ""));
    call.reject(
        Errc::missing_key,
        fmt::format("{} is missing{} on {}; give it on all ranks, or set `missing` to skip or zero",
                    path_text(*incomplete),
                    skipped_is_absent && incomplete->facts.skipped != 0 ? ", or was skipped as not finite," : "",
                    rank_list(ranks)),
        ranks);
  }
  const SharedSettings& limits = call.group().settings();
  if (bytes > limits.max_bytes || tally_.order().size() > limits.max_entries) {
    call.reject(
        Errc::limit_exceeded,
        fmt::format("the result has {} values and {} bytes of tensors, where max_entries is {} and max_bytes is {}",
                    tally_.order().size(), bytes, limits.max_entries, limits.max_bytes),
        {});
  }
  return needs;
}

/// Chooses where tensors are reduced: those too large to ride, on the devices if all ranks have one. Gives a queue with
/// all the memory for this rank's part, if it has any there.
std::optional<Queue> Reducer::prepare_device(Call& call, std::span<const ByteView> messages,
                                             const ReduceOptions& options, ResultBuilder::Request& request) {
  std::optional<Queue> queue;
  const auto reserve = [&] {
    const DeviceRoom room = measure_room(request, call.group(), devices_);
    if (room.is_needed)
      queue.emplace(devices_.queue(options.stream, options.allocator)).reserve(room.results, room.scratch);
  };
  if (spare_suffices(tally_, call.group().size(), request.in_place)) {
    try {
      reserve();
    } catch (const Error& error) {
      if (!error.recoverable() || !queue) throw;
      queue->reserve_results(devices_.take_spare());
    }
    return queue;
  }
  if ((tally_.flags() & NoteHead::kTensorsFollow) == 0) {
    keep_notes(messages, request.absent_is_zero);
  } else {
    const DeviceLink* link = devices_.link(call, options.stream);
    request.device_jobs = link == nullptr || link->all_have_devices();
  }
  call.vote([&] {
    survey_.download(
        [&](const Held& held) { return !is_device_job(tally_.cell(held.slot->node->cell), request.device_jobs); });
    reserve();
  });
  return queue;
}

/// Lets the tensors that rode in the messages outlast a further round.
void Reducer::keep_notes(std::span<const ByteView> messages, bool absent_is_zero) {
  std::vector<ByteView> copies;
  for (const ByteView message : messages) {
    ByteWriter& copy = kept_notes_.at(copies.size());
    copy.clear();
    copy.append(message);
    copies.push_back(copy.view());
  }
  tally_.read(*table_, copies, absent_is_zero);
}

void Reducer::reject_mismatch(Call& call, const Cell& cell) const {
  const bool types_differ = (cell.facts.flags & Facts::kTypesDiffer) != 0;
  const bool ops_differ = !types_differ && (cell.facts.flags & Facts::kOpsDiffer) != 0;
  std::string mine;
  if (const Held* held = held_at(cell); holds(held)) {
    const Form& form = held->slot->form;
    if (ops_differ) {
      mine = fmt::format("reduced by {}", name(form.op()));
    } else if (form.category() == Category::number && types_differ) {
      mine = "a single number";
    } else if (form.category() == Category::tied) {
      const auto all = survey_.held();
      const auto other = std::find_if(all.begin(), all.end(), [&form](const Held& h) { return h.hash == form.extent; });
      mine = kTied + describe(other->slot->node->path());
    } else {
      mine = describe(bare(*held->value));
    }
  }
  const std::vector<Answer> answers = call.poll(mine);
  const bool has_tie =
      std::ranges::any_of(answers, [](const Answer& answer) { return answer.text.starts_with(kTied); });
  const char* remedy = ops_differ ? "give it one operation on all ranks"
                       : has_tie  ? "tie the same keys on all ranks, and give one of them on every rank that has any"
                                  : "give it one type and shape on all ranks, or gather it";
  call.reject(Errc::schema_mismatch, fmt::format("{} is {}; {}", path_text(cell), contrast(answers), remedy),
              dissenters(answers));
}

const Held* Reducer::held_at(const Cell& cell) const {
  const auto all = survey_.held();
  const auto held = std::find_if(all.begin(), all.end(),
                                 [&cell](const Held& h) { return h.slot->node == cell.node && h.role != Role::rule; });
  return held != all.end() ? &*held : nullptr;
}

/// Returns whether all ranks already have the same findings.
bool Reducer::reduce_tensors(Group& group, Queue* queue, Findings& findings) {
  const bool rode = (tally_.flags() & NoteHead::kTensorsFollow) == 0;
  if (rode && !group.is_direct()) {
    bool finite = true;
    for (const TensorJob& job : builder_.jobs())
      finite &= finish_elements(job, tally_.cell(job.cell).elements[0], group.rank(), findings);
    return finite;
  }
  find_weights(group);
  if (!rode) {
    if (!builder_.host_jobs().empty()) reduce_scatter_.run(group, builder_.host_jobs(), findings);
    if (!builder_.device_jobs().empty())
      reduce_on_device(group, devices_.link(), *queue, builder_.device_jobs(), findings);
    return false;
  }
  for (const TensorJob& job : builder_.jobs()) {
    reduce_elements(job, std::span(tally_.cell(job.cell).elements).first(group.size()), job.count, job.output,
                    findings);
  }
  return true;
}

/// Sets each job's weights. Those in which every rank counts once share a row of ones.
void Reducer::find_weights(Group& group) {
  const auto size = static_cast<std::size_t>(group.size());
  std::vector<TensorJob*> uneven;
  for (TensorJob& job : builder_.jobs()) {
    const Facts& facts = tally_.cell(job.cell).facts;
    if (facts.count != size || (facts.flags & Facts::kWeighted) != 0) uneven.push_back(&job);
  }
  weights_.assign((1 + uneven.size()) * size, 1);
  for (TensorJob& job : builder_.jobs()) job.weights = weights_.data();
  if (uneven.empty()) return;

  const auto factor = [](const TensorJob& job, double weight) { return job.recipe.op == Op::mean ? weight : 1; };
  std::vector<ByteReader> shared;
  if (!group.is_direct()) {  // a merged message no longer says who gave what
    ByteWriter mine;
    for (const TensorJob* job : uneven)
      mine.put(job->input != nullptr ? factor(*job, builder_.held(job->cell)->weight) : 0);
    for (const ByteView theirs : group.share(mine.view())) shared.emplace_back(theirs);
  }
  for (std::size_t i = 0; i < uneven.size(); ++i) {
    const Cell& cell = tally_.cell(uneven[i]->cell);
    double* row = &weights_[(1 + i) * size];
    for (std::size_t rank = 0; rank < size; ++rank) {
      if (group.is_direct()) {
        row[rank] = (cell.counted >> rank & 1) != 0 ? factor(*uneven[i], cell.weights[rank]) : 0;
      } else {
        row[rank] = shared[rank].get<double>();
      }
    }
    uneven[i]->weights = row;
  }
}

}  // namespace dictcomm::detail
