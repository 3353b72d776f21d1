#pragma once
#include <cstdint>
#include <vector>

#include "runtime/collectives/reduce/key_table.hpp"

namespace dictcomm::detail {

using Slots = std::vector<const Slot*>;

/// One value of this rank's dict. A container is one too, and comes before what it holds.
struct Leaf {
  const Value* value;  ///< with its tags; null for Category::rule
  const Form* slot_form;
  union {
    std::int64_t bits;      ///< of a scalar
    const void* elements;   ///< of a tensor: on the host, in row-major order; null while they are not
    std::uint64_t version;  ///< of a container: while it stays, so do the places of the values inside
  };
  std::uint32_t weight;  ///< a position in Leaves::weights
  std::uint8_t op_code;
  bool is_skipped;  ///< by NonFinite::skip
  bool is_real;     ///< a plain double, which its column holds as it is

  Op op() const { return static_cast<Op>(op_code); }
  const Form& form() const { return *slot_form; }
  const void* data() const { return form().is_tensor() ? elements : &bits; }
  bool is_only_on_device() const { return form().has_elements() && form().is_on_device() && elements == nullptr; }
};

/// This rank's dict, flattened.
struct Leaves {
  std::vector<Leaf> all;
  Slots slots;                           ///< of each leaf; null for a key that has none yet
  std::vector<double> weights;           ///< the call's, and then one for each rule up to the last that has any
  std::vector<std::uint32_t> scattered;  ///< positions of the tensors that are strided or on a device
  std::size_t leading_reals = 0;         ///< how many of the first leaves are real, which loops can take with no test
  std::uint64_t tensor_bytes = 0;        ///< without single numbers
  bool any_on_device = false;
  bool any_skipped = false;
  bool any_integer_mean = false;  ///< of a tensor that is no single number

  // Where they lie in a Plan.
  std::uint32_t covering_plan = 0;     ///< the number of the cached plan whose entries they are, all of them; or 0
  std::vector<std::uint32_t> fields;   ///< of each leaf
  std::vector<std::uint32_t> entries;  ///< of each leaf

  void resize(std::size_t size) {
    all.resize(size);
    slots.resize(size);
  }
  bool is_weightless(const Leaf& leaf) const { return leaf.form().op() == Op::mean && weights[leaf.weight] == 0; }
  bool contributes(const Leaf& leaf) const {
    return leaf.form().has_elements() && !leaf.is_skipped && !is_weightless(leaf);
  }
  /// What this rank has in one of the plan's fields; null if it has no such key.
  const Leaf* at(std::uint32_t field) const {
    if (by_field_.empty()) index();
    return field < by_field_.size() ? by_field_[field] : nullptr;
  }
  /// To be called when `all` or `fields` have changed.
  void forget_index() { by_field_.clear(); }

 private:
  void index() const {
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (fields[i] >= by_field_.size()) by_field_.resize(std::max<std::size_t>(fields[i] + 1, all.size()));
      if (all[i].value != nullptr) by_field_[fields[i]] = &all[i];
    }
  }

  mutable std::vector<const Leaf*> by_field_;
};

}  // namespace dictcomm::detail
