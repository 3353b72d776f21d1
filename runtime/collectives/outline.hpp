// The outline of a dict is the dict without its tensors' elements. It tells whether another dict can be made equal to
// that one in place.
#pragma once
#include <utility>
#include <vector>

#include <dictcomm/value.hpp>

namespace dictcomm::detail {

/// A copy in which each tensor is a small one that holds its dtype and shape.
Dict write_outline(const Dict& dict);
/// Turns those into views of that dtype and shape, which all show one element of zeros. Throws `corrupt_data`.
void read_outline(Dict& outline);

/// In the order of the dict, and of its outline.
std::vector<const Tensor*> tensors_of(const Dict& dict);

/// A rank's values, paired with those of an outline that has been read.
struct Match {
  /// Throws unless `mine` has the outline's keys, and tensors that can take the elements of its tensors.
  Match(Dict& mine, const Dict& outline);

  std::vector<const Tensor*> targets;  ///< in the order of tensors_of(outline)
  std::vector<Path> paths;             ///< of those
  /// Positions of targets that are one view. Any other sharing is refused.
  std::vector<std::pair<std::size_t, std::size_t>> ties;
  std::vector<std::pair<Value*, const Value*>> replacements;  ///< of the values that hold no tensor
};

}  // namespace dictcomm::detail
