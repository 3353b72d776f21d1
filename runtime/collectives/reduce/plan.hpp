#pragma once
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/collectives/reduce/kernels.hpp"
#include "runtime/collectives/reduce/leaves.hpp"

namespace dictcomm::detail {

struct Outcome;

/// The types in which a value is given, and where: by one rank, or by all.
struct Given {
  static Given by(const Form& form);
  void add(const Given& other);

  std::uint32_t dtypes;         ///< one bit for each DType
  std::uint32_t tensor_dtypes;  ///< those given as tensors
  std::uint8_t dimensions;      ///< the most of any tensor
  bool on_device;
  bool on_host;
  bool is_real;  ///< only as a plain double, with an operation that gives one
};

/// All that follows from a layout, which is a list of slots, parents first: where each value lies in a message.
///
/// Each slot is an *entry*, and each path a *field*. A path has several entries if ranks give it in several forms.
/// A rank whose leaves are some of the entries, in their order, can use the plan, and says which with a bitmap.
struct Plan {
  static constexpr std::uint32_t kNone = UINT32_MAX;
  /// Up to this size a tensor lies end to end with its like, so that one loop reduces them all.
  static constexpr std::size_t kPackedBytes = 1024;

  enum class Conflict : std::uint8_t { none, ops, types };
  struct Entry {
    std::uint32_t field;
    std::uint32_t parent;  ///< that field's
    Given given;
    bool is_rule;
    bool is_value;
    bool is_mean;
  };
  struct Field {
    const Slot* slot;      ///< the first entry's that is a value, if any is
    std::uint32_t parent;  ///< kNone at the top
    std::uint32_t exact;   ///< its place in the column of integers, if some entry is one
    std::size_t offset;    ///< of a tensor's elements in an eager message
    Conflict conflict;
  };
  /// Neighbouring fields of single numbers with one operation.
  struct Column {
    Op op;
    std::uint32_t begin;
    std::uint32_t end;
    const Kernels* kernels;
  };

  /// `is_wide` if eager tensors travel in the type that they accumulate in.
  Plan(Slots layout, KeyTable& table, bool is_wide);

  /// Sets each slot's `entry`, and returns the visit for which they hold.
  std::uint64_t mark_slots(KeyTable& table) const;
  /// Gives each field with a negative weight its parent's.
  void inherit(double* weights, double top) const;
  /// The bytes of a tensor's field in an eager message.
  std::size_t element_size(std::uint32_t field) const;

  Slots slots;
  std::vector<Entry> entries;
  std::vector<Field> fields;  ///< single numbers by operation, then tensors by type and operation, then the rest
  std::uint32_t numbers = 0;
  std::uint32_t tensors_end = 0;
  std::vector<Column> columns;
  std::vector<std::uint32_t> exacts;  ///< the field of each
  std::vector<std::size_t> starts;    ///< for each tensor and for the end, the elements of all tensors before it
  std::size_t tensor_bytes = 0;       ///< as they are given
  std::size_t element_bytes = 0;      ///< in an eager message
  bool is_wide;
  bool has_means = false;
  bool has_conflict = false;

  std::uint32_t number = 0;    ///< by which all ranks know it; 0 for a draft, which a message must spell out
  bool is_superseded = false;  ///< some ranks need a larger one, so the others use that too
  std::array<std::shared_ptr<Outcome>, 2> outcomes;  ///< the last irregular one, and the last regular one

 private:
  void find_fields(KeyTable& table);
  void sort_fields();
  void lay_out();
};

/// The plans that calls have ended with lately. All ranks see the same calls end, so their caches are equal.
class PlanCache {
 public:
  /// It keeps two plans whatever their size, and more while all have `most_entries` between them.
  PlanCache(KeyTable& table, bool is_wide, std::size_t most_entries)
      : table_(&table), is_wide_(is_wide), most_entries_(most_entries) {}

  KeyTable& table() const { return *table_; }
  /// Forgets all plans, as their table is gone.
  void reset(KeyTable& table);

  /// The best plan for the leaves, which then know their places in it. Its tensors have `most_bytes` at most.
  Plan& choose(Leaves& leaves, std::size_t most_bytes);
  /// Gives the leaves their places in a plan that has all their slots, in any order.
  void move(Leaves& leaves, const Plan& plan) const;
  Plan& at(std::uint32_t number) const;
  /// The plan with exactly these slots. A draft lasts until the next adopt().
  Plan& find_or_draft(const Slots& slots);

  /// Makes this the most recent plan. All ranks do so with the same plans, in the same order.
  void adopt(Plan& plan) {
    if (plan.number == 0 || plans_.front().get() != &plan) promote(plan);
    plan.is_superseded = false;
    drafts_.clear();
  }
  /// Notes that the ranks' layouts differ and have this union, which from now on serves for its parts.
  void supersede_parts_of(const Plan& plan);

 private:
  void promote(Plan& plan);

  KeyTable* table_;
  bool is_wide_;
  std::size_t most_entries_;
  std::vector<std::unique_ptr<Plan>> plans_;  // the most recent first
  std::vector<std::unique_ptr<Plan>> drafts_;
  std::uint32_t last_number_ = 0;
};

}  // namespace dictcomm::detail
