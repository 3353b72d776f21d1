#pragma once
#include <cstdint>
#include <vector>

#include "runtime/collectives/reduce/key_table.hpp"

namespace dictcomm::detail {

/// One value of this rank's dict. A container is one too, and comes before what it holds.
struct Leaf {
  const Value* value;  ///< with its tags; null for Category::rule
  const Slot* slot;
  union {
    std::int64_t bits;      ///< of a scalar
    const void* elements;   ///< of a tensor: on the host, in row-major order; null while they are not
    std::uint64_t version;  ///< of a container: while it stays, so do the places of the values inside
  };
  std::uint32_t weight;  ///< a position in Leaves::weights
  std::uint8_t kind;     ///< the value's Value::Kind
  std::uint8_t op;
  bool is_skipped;  ///< by NonFinite::skip

  const Form& form() const { return slot->form; }
  const void* data() const { return form().is_tensor() ? elements : &bits; }
  bool is_only_on_device() const { return form().has_elements() && form().is_on_device() && elements == nullptr; }
};

/// This rank's dict, flattened.
struct Leaves {
  std::vector<Leaf> all;
  std::vector<double> weights;           ///< the call's, and then one for each rule up to the last that has any
  std::vector<std::uint32_t> scattered;  ///< positions of the tensors that are strided or on a device
  std::uint64_t tensor_bytes = 0;        ///< without single numbers
  bool any_on_device = false;
  bool any_skipped = false;
  bool any_integer_mean = false;  ///< of a tensor that is no single number

  // Where they lie in a Plan.
  std::uint32_t covering_plan = 0;     ///< the number of the cached plan whose entries they are, all of them; or 0
  std::vector<std::uint32_t> cells;    ///< of each leaf
  std::vector<std::uint32_t> entries;  ///< of each leaf

  bool is_weightless(const Leaf& leaf) const { return leaf.form().op() == Op::mean && weights[leaf.weight] == 0; }
  bool contributes(const Leaf& leaf) const {
    return leaf.form().has_elements() && !leaf.is_skipped && !is_weightless(leaf);
  }
  /// What this rank has in one of the plan's cells; null if it has no such key.
  const Leaf* at(std::uint32_t cell) const {
    if (by_cell_.empty()) index();
    return cell < by_cell_.size() ? by_cell_[cell] : nullptr;
  }
  /// To be called when `all` or `cells` have changed.
  void forget_index() { by_cell_.clear(); }

 private:
  void index() const {
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (cells[i] >= by_cell_.size()) by_cell_.resize(std::max<std::size_t>(cells[i] + 1, all.size()));
      if (all[i].value != nullptr) by_cell_[cells[i]] = &all[i];
    }
  }

  mutable std::vector<const Leaf*> by_cell_;
};

}  // namespace dictcomm::detail
