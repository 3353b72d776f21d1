// In place, tensors that share memory are either one tensor under several keys, or a fault.
#include <fmt/format.h>

#include <algorithm>

#include "runtime/collectives/reduce/flatten.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {

/// False if it takes find_ties() to tell.
bool Flattener::are_separate(Recent& recent) {
  if (recent.is_separate) return true;
  ranges_.clear();
  for (const Leaf& leaf : leaves_->all) {
    if (leaf.value == nullptr || bare(*leaf.value).kind() != Value::Kind::tensor) continue;
    const auto& tensor = leaf.value->as<Tensor>();
    ranges_.add(tensor.raw_data(), tensor.byte_size(), tensor.is_contiguous());
  }
  const bool are_separate = ranges_.are_separate();
  recent.is_separate = are_separate && leaves_->scattered.empty();
  return are_separate;
}

bool Flattener::find_ties() {
  const auto leaf = [this](std::size_t tensor) -> const Leaf& { return leaves_->all[walked_tensors_[tensor].first]; };
  std::vector<const Tensor*> tensors(walked_tensors_.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i] = &leaf(i).value->as<Tensor>();
  const Overlaps overlaps = find_overlaps(tensors);
  if (overlaps.clash) {
    const auto [first, second] = *overlaps.clash;
    refuse(Errc::invalid_argument, leaf(first).value,
           fmt::format("overlaps {} in memory, so it cannot be reduced in place",
                       first == second ? "itself" : path_text(leaf(second).value)));
  }
  // Ranks may list the keys in different orders, and must still pick the same one to reduce.
  const auto merit = [&](std::size_t tensor) {
    const std::uint64_t hash = walked_tensors_[tensor].second;
    return std::pair(request_->holders != nullptr ? request_->holders->at(hash) : 0, ~hash);
  };
  for (const std::vector<std::size_t>& tie : overlaps.ties) {
    const std::size_t best = std::ranges::max(tie, {}, merit);
    const Leaf& chosen = leaf(best);
    for (const std::size_t tensor : tie) {
      if (tensor == best) continue;
      const Leaf& other = leaf(tensor);
      tied_to_[other.value] = walked_tensors_[best].second;
      if (other.op() != chosen.op() ||
          (other.op() == Op::mean && leaves_->weights[other.weight] != leaves_->weights[chosen.weight])) {
        refuse(Errc::invalid_argument, other.value,
               "is the same tensor as " + path_text(chosen.value) + ", but has another operation or weight");
      }
    }
  }
  return !tied_to_.empty();
}

}  // namespace dictcomm::detail
