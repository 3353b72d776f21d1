#include "runtime/collectives/reduce/rejections.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/rank_list.hpp"
#include "serialization/describe.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

constexpr const char* kTied = "the same tensor as ";

std::string path_text(const Slot& slot) { return describe(slot.node->path()); }

bool holds(const Leaf* leaf) { return leaf != nullptr && leaf->form().is_value(); }

std::string form_text(const Leaf& leaf, Plan::Conflict conflict, const Leaves& leaves) {
  const Form& form = leaf.form();
  if (conflict == Plan::Conflict::ops) return fmt::format("reduced by {}", name(form.op()));
  if (form.category() == Category::number && conflict == Plan::Conflict::types) return "a single number";
  if (form.category() != Category::tied) return describe(bare(*leaf.value));
  const auto other = std::ranges::find(leaves.slots, form.extent, [](const Slot* each) { return each->node->hash; });
  return kTied + path_text(**other);
}

}  // namespace

void reject_mismatch(Call& call, const Plan& plan, const Outcome& outcome, const Leaves& leaves) {
  const std::uint32_t field = *outcome.mismatch;
  const Plan::Conflict conflict = plan.fields[field].conflict;
  const Leaf* own = leaves.at(field);
  const std::vector<Answer> answers = call.poll(holds(own) ? form_text(*own, conflict, leaves) : "");
  const bool has_tie =
      std::ranges::any_of(answers, [](const Answer& answer) { return answer.text.starts_with(kTied); });
  const char* remedy = conflict == Plan::Conflict::ops ? "give it one operation on all ranks"
                       : has_tie ? "tie the same keys on all ranks, and give one of them on every rank that has any"
                                 : "give it one type and shape on all ranks, or gather it";
  call.reject(Errc::schema_mismatch,
              fmt::format("{} is {}; {}", path_text(*outcome.rows[field].slot), contrast(answers), remedy),
              dissenters(answers));
}

void reject_incomplete(Call& call, const Outcome& outcome, const Leaves& leaves) {
  const Outcome::Row& row = outcome.rows[*outcome.incomplete];
  const Leaf* own = leaves.at(*outcome.incomplete);
  const bool skipped_is_absent = outcome.terms.missing.has_value();
  const bool lacks = !holds(own) || (skipped_is_absent && own->is_skipped);
  const std::vector<int> ranks = members(call.poll(lacks && !call.has_joined() ? "lacks" : ""));
  call.reject(
      Errc::missing_key,
      fmt::format("{} is missing{} on {}; give it on all ranks, or set `missing` to skip or zero", path_text(*row.slot),
                  skipped_is_absent && row.counts.skipped != 0 ? ", or was skipped as not finite," : "",
                  rank_list(ranks)),
      ranks);
}

void reject_size(Call& call, const Outcome& outcome) {
  const SharedSettings& limits = call.group().settings();
  call.reject(
      Errc::limit_exceeded,
      fmt::format("the result has {} values and {} bytes of tensors, where max_entries is {} and max_bytes is {}",
                  outcome.order.size(), outcome.bytes, limits.max_entries, limits.max_bytes),
      {});
}

void reject_overflow(Call& call, const Outcome& outcome, const Leaves& leaves, std::uint32_t field) {
  if (field >= outcome.rows.size() || outcome.rows[field].slot == nullptr)
    throw_corrupt("a rank's findings are about no key");
  const Slot& slot = *outcome.rows[field].slot;
  const std::vector<int> ranks = members(call.poll(holds(leaves.at(field)) ? "holds" : ""));
  call.reject(
      Errc::overflow,
      fmt::format("the {} of {} over {} does not fit {}", name(slot.form.op()), path_text(slot), rank_list(ranks),
                  outcome.terms.in_place       ? "its type; use all_reduce or a wider type"
                  : is_bitwise(slot.form.op()) ? "a 64-bit integer; give it one type on all ranks"
                                               : "a 64-bit integer; use a float"),
      ranks);
}

}  // namespace dictcomm::detail
