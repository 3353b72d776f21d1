#include "runtime/collectives/reduce/merge.hpp"

#include <algorithm>

namespace dictcomm::detail {
namespace {

/// Adds the part's slots that `slots` lacks, each after those that come before it in the part. So the part's slots are
/// in the union's order too, unless the ranks list the same keys in different orders.
void weave(Slots& slots, const Partial& part, KeyTable& table) {
  const std::uint64_t visit = table.begin_visit();
  for (std::uint32_t i = 0; i < slots.size(); ++i) slots[i]->visit = visit, slots[i]->entry = i + 1;
  Slots woven;
  std::uint32_t taken = 0;
  for (std::size_t i = 0; i < part.firsts.size(); ++i) {
    if (part.firsts[i] == Plan::kNone) continue;
    const Slot* slot = part.plan->slots[i];
    if (slot->visit != visit) {
      slot->visit = visit, slot->entry = 0;
      woven.push_back(slot);
    }
    for (; taken < slot->entry; ++taken) woven.push_back(slots[taken]);
  }
  woven.insert(woven.end(), slots.begin() + taken, slots.end());
  slots = std::move(woven);
}

}  // namespace

Partial* Merger::run(std::span<const ByteView> messages, bool absent_is_zero, int read_ahead) {
  size_ = messages.size();
  for (const ByteView message : messages) {
    if ((ByteReader(message).get<Partial::Header>().flags & Partial::kNewKeys) != 0) return nullptr;
  }
  bool plans_differ = false;
  for (std::size_t i = 0; i < size_; ++i) {
    if (std::cmp_not_equal(i, read_ahead)) parts_[i].read(messages[i], plans_, absent_is_zero);
    plans_differ |= parts_[i].plan != parts_[0].plan;
  }
  if (plans_differ) unite();
  return &fold(0, static_cast<int>(size_));
}

void Merger::merge(ByteView left, ByteView right, bool absent_is_zero, ByteWriter& out) {
  const Partial* both = run(std::array{left, right}, absent_is_zero);
  both != nullptr ? both->write(out) : out.put(Partial::kAnnouncement);
}

void Merger::unite() {
  const std::span parts = std::span(parts_).first(size_);
  Slots slots;
  bool is_eager = true;
  for (Partial& part : parts) {
    part.expand();
    weave(slots, part, plans_.table());
    is_eager &= part.is_eager();
  }
  Plan& plan = plans_.find_or_draft(slots);
  plan.mark_slots(plans_.table());
  for (Partial& part : parts) {
    if (!is_eager) part.flags |= Partial::kRendezvous;
    if (part.plan != &plan) part.move_to(plan);
  }
}

Partial& Merger::fold(int low, int high) {
  if (high - low == 1) return parts_[low];
  const int middle = tree_split(low, high);
  merged_[middle].merge(fold(low, middle), fold(middle, high));
  return merged_[middle];
}

void Merger::keep_elements() {
  for (std::size_t i = 0; i < size_; ++i) {
    Partial& part = parts_[i];
    kept_[i].assign(part.elements, part.elements + part.plan->element_bytes);
    part.elements = kept_[i].data();
  }
}

}  // namespace dictcomm::detail
