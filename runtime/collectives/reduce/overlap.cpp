#include "runtime/collectives/reduce/overlap.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>
#include <tuple>

#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

/// The bytes from `begin` up to `end` belong to a tensor, or bound those that do.
struct Range {
  int device;
  std::intptr_t begin;
  std::intptr_t end;
  std::size_t tensor;
  friend auto operator<=>(const Range&, const Range&) = default;
};

Range bounds(const Tensor& tensor, std::size_t position) {
  const auto start = reinterpret_cast<std::intptr_t>(tensor.raw_data());
  const auto item = static_cast<std::intptr_t>(item_size(tensor.dtype()));
  Range range{tensor.device().index(), start, start + item, position};
  if (tensor.is_contiguous()) range.end = start + static_cast<std::intptr_t>(tensor.byte_size());
  const auto strides = TensorAccess::state(tensor).strides;
  for (std::size_t d = 0; d < strides.size(); ++d)
    (strides[d] < 0 ? range.begin : range.end) += strides[d] * (tensor.shape()[d] - 1) * item;
  return range;
}

/// A quick proof, where one exists, that no two elements coincide: each stride clears all that the smaller ones span.
bool is_plainly_distinct(const Tensor& tensor) {
  std::vector<std::pair<std::int64_t, std::int64_t>> steps;
  const auto strides = TensorAccess::state(tensor).strides;
  for (std::size_t d = 0; d < strides.size(); ++d) {
    if (tensor.shape()[d] > 1) steps.emplace_back(std::abs(strides[d]), tensor.shape()[d]);
  }
  std::sort(steps.begin(), steps.end());
  std::int64_t span = 0;
  for (const auto& [stride, extent] : steps) {
    if (stride <= span) return false;
    span += stride * (extent - 1);
  }
  return true;
}

/// Looks at every run of elements of tensors whose bounds overlap.
void inspect(std::span<const Tensor* const> tensors, std::span<const Range> cluster, Overlaps& found) {
  using View = std::tuple<const void*, DType, std::vector<std::int64_t>>;
  std::map<View, std::vector<std::size_t>> views;
  for (const Range& range : cluster) {
    const Tensor& tensor = *tensors[range.tensor];
    const auto strides = TensorAccess::state(tensor).strides;
    std::vector<std::int64_t> layout{static_cast<std::int64_t>(strides.size())};
    layout.insert(layout.end(), tensor.shape().begin(), tensor.shape().end());
    layout.insert(layout.end(), strides.begin(), strides.end());
    views[{tensor.raw_data(), tensor.dtype(), std::move(layout)}].push_back(range.tensor);
  }
  std::vector<Range> runs;
  for (const auto& [view, positions] : views) {
    if (positions.size() > 1) found.ties.push_back(positions);
    const std::size_t position = positions[0];
    const Tensor& tensor = *tensors[position];
    if (views.size() == 1 && is_plainly_distinct(tensor)) return;
    if (const Range all = bounds(tensor, position);
        tensor.byte_size() > static_cast<std::size_t>(all.end - all.begin)) {
      found.clash = {position, position};
      return;
    }
    const auto item = static_cast<std::intptr_t>(item_size(tensor.dtype()));
    for_each_run(tensor, [&](std::int64_t offset, std::size_t length) {
      const std::intptr_t begin = reinterpret_cast<std::intptr_t>(tensor.raw_data()) + offset * item;
      runs.push_back({0, begin, begin + static_cast<std::intptr_t>(length) * item, position});
    });
  }
  std::sort(runs.begin(), runs.end());
  const auto first =
      std::adjacent_find(runs.begin(), runs.end(), [](const Range& a, const Range& b) { return a.end > b.begin; });
  if (first != runs.end()) found.clash = {first[0].tensor, first[1].tensor};
}

}  // namespace

Overlaps find_overlaps(std::span<const Tensor* const> tensors) {
  std::vector<Range> ranges;
  ranges.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i]->numel() != 0) ranges.push_back(bounds(*tensors[i], i));
  }
  if (!std::is_sorted(ranges.begin(), ranges.end())) std::sort(ranges.begin(), ranges.end());
  Overlaps found;
  for (auto first = ranges.begin(), last = first; first != ranges.end() && !found.clash; first = last) {
    std::intptr_t end = first->end;
    for (++last; last != ranges.end() && last->device == first->device && last->begin < end; ++last)
      end = std::max(end, last->end);
    if (last - first > 1 || !tensors[first->tensor]->is_contiguous()) inspect(tensors, {first, last}, found);
  }
  return found;
}

bool QuickOverlapCheck::are_separate() {
  const auto reaches_into = [this](std::uint32_t a, std::uint32_t b) { return ranges_[a].second > ranges_[b].first; };
  const auto is_in_order = [&] { return std::ranges::adjacent_find(by_address_, reaches_into) == by_address_.end(); };
  if (!are_contiguous_) return false;
  if (by_address_.size() == ranges_.size() && is_in_order()) return true;
  by_address_.resize(ranges_.size());
  std::iota(by_address_.begin(), by_address_.end(), 0);
  std::ranges::sort(by_address_, {}, [this](std::uint32_t position) { return ranges_[position].first; });
  return is_in_order();
}

}  // namespace dictcomm::detail
