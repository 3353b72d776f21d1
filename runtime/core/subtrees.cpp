#include "runtime/core/subtrees.hpp"

#include <algorithm>
#include <array>

#include "runtime/core/schedule.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kAlignment = 16;

/// Those on either side of a rank. The parts are ascending.
template <class Part>
std::array<std::span<const Part>, 2> halves(std::span<const Part> parts, int middle) {
  const auto left = static_cast<std::size_t>(std::ranges::lower_bound(parts, middle, {}, &Part::low) - parts.begin());
  if (left != 0 && parts[left - 1].high > middle) throw_corrupt("a message speaks for no subtree of the ranks");
  return {parts.first(left), parts.subspan(left)};
}

}  // namespace

void concatenate(ByteView left, ByteView right, ByteWriter& out) {
  out.append(left);
  out.append(right);
}

bool Subtrees::read(ByteView bundle) {
  if (bundle.size() < sizeof(Footer)) return false;
  const auto footer = ByteReader(bundle.last(sizeof(Footer))).get<Footer>();
  if (footer.mark != Footer::kMark) return false;
  bundle = bundle.first(bundle.size() - sizeof(Footer));
  if (footer.entries > bundle.size() / sizeof(Entry)) throw_corrupt("a length reaches past the end");
  ByteReader index(bundle.last(footer.entries * sizeof(Entry)));
  for (ByteReader messages(bundle.first(bundle.size() - index.left())); index.left() != 0; messages.align(kAlignment)) {
    const auto entry = index.get<Entry>();
    if (entry.low < 0 || entry.low >= entry.high || entry.high > size_) throw_corrupt("a message speaks for no ranks");
    parts_.push_back({entry.low, entry.high, messages.take(entry.bytes)});
  }
  return true;
}

ByteView Subtrees::bundle(const Merge& merge) {
  if (!is_indexed_ && parts_.size() == 1) return parts_[0].message;
  ByteWriter& out = bundles_[turn_ ^= 1];
  out.clear();
  if (!is_indexed_) {
    merge(parts_[0].message, parts_[1].message, out);
    parts_.assign(1, {0, size_, out.view()});
    return out.view();
  }
  std::ranges::sort(parts_, {}, &Part::low);
  if (std::ranges::adjacent_find(parts_, [](const Part& a, const Part& b) { return a.high > b.low; }) != parts_.end())
    throw_corrupt("two messages speak for one rank");
  entries_.clear();
  write(0, size_, parts_, merge, out);
  out.append(std::as_bytes(std::span(entries_)));
  out.put(Footer{entries_.size()});
  clear();
  read(out.view());
  return out.view();
}

/// Appends a message for each whole subtree among the parts, which lie within the ranks from `low` up to `high`.
void Subtrees::write(int low, int high, Parts parts, const Merge& merge, ByteWriter& out) {
  int ranks = 0;
  for (const Part& part : parts) ranks += part.high - part.low;
  if (ranks == high - low) {
    const std::size_t start = out.size();
    merge_into(low, high, parts, merge, out, 0);
    entries_.push_back({low, high, out.size() - start});
    out.align(kAlignment);
  } else if (ranks != 0) {
    const int middle = tree_split(low, high);
    const auto [left, right] = halves(parts, middle);
    write(low, middle, left, merge, out);
    write(middle, high, right, merge, out);
  }
}

/// The parts are all those of a subtree. It may use the spare writers from `spare` on.
void Subtrees::merge_into(int low, int high, Parts parts, const Merge& merge, ByteWriter& out, std::size_t spare) {
  if (parts.size() == 1) return out.append(parts[0].message);
  const auto merged = [&](int from, int to, Parts half, std::size_t into) {
    if (half.size() == 1) return half[0].message;
    if (spares_.size() <= into) spares_.resize(into + 1);
    spares_[into].clear();
    merge_into(from, to, half, merge, spares_[into], spare + 2);
    return spares_[into].view();
  };
  const int middle = tree_split(low, high);
  const auto [left, right] = halves(parts, middle);
  const ByteView first = merged(low, middle, left, spare);
  merge(first, merged(middle, high, right, spare + 1), out);
}

ByteView Subtrees::whole() const {
  if (parts_.size() != 1 || parts_[0].high - parts_[0].low != size_)
    throw_corrupt("a message does not speak for all ranks");
  return parts_[0].message;
}

}  // namespace dictcomm::detail
