#pragma once
#include <array>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include <dictcomm/options.hpp>

#include "runtime/collectives/reduce/leaves.hpp"
#include "runtime/collectives/reduce/overlap.hpp"
#include "runtime/core/call.hpp"
#include "runtime/device/devices.hpp"

namespace dictcomm::detail {

/// Turns this rank's dict into Leaves, and checks it on the way. A dict that was flattened lately and has kept its keys
/// is not walked again: its leaves are compared with what they point to.
class Flattener {
 public:
  /// How many ranks hold each path, by its hash.
  using Holders = std::unordered_map<std::uint64_t, std::uint32_t>;
  struct Request {
    const Dict& dict;
    const ReduceOptions& options;
    const SharedSettings& limits;
    bool in_place;
    /// If known: of a tensor's keys, it is reduced under the one that most ranks hold.
    const Holders* holders = nullptr;
  };

  explicit Flattener(Devices& devices) : devices_(devices) {}

  /// Throws for a fault in the dict or the options. The request must last as long as the leaves are used.
  Leaves& run(const Request& request, KeyTable& table);
  /// Those of the keys that have no slot yet. Unless there are none, the leaves are of no use.
  ByteView definitions() const { return definitions_.view(); }
  bool has_ties() const { return !tied_to_.empty(); }
  /// Makes the elements of strided tensors and of single numbers on the device readable, and with `all`, of all.
  void read_elements(bool all);
  /// Brings the elements of the chosen device tensors to the host, in one copy.
  void download(const std::function<bool(std::size_t position)>& wanted);
  /// Applies NonFinite::skip or NonFinite::error.
  void find_non_finite();
  /// Lets go of the copies made of strided and device tensors.
  void clear() { copies_.clear(); }
  /// To be called when the key table starts afresh.
  void forget_keys();

 private:
  using Entry = Dict::Iterator<const Dict::Entry>;
  /// Where the walk stands.
  struct Step {
    const Step* parent;
    const Key* key;
    KeyNode* node;  // null if unknown
    std::uint64_t hash;
    std::uint64_t depth;
    Op op;
    std::uint32_t weight;  // as in Leaf

    std::vector<Key> keys() const;
    bool is_at(std::span<const Key> path) const;
  };
  /// A dict's leaves, and what they depend on.
  struct Recent {
    Leaves leaves;
    std::uint64_t version = 0;  // of the dict's layout
    bool is_complete = false;   // every leaf has a slot, and none is tied
    bool is_separate = false;   // the tensors are contiguous, on the host, and known to share no memory
    Op op = Op::sum;
    bool absent_is_zero = false;
    std::vector<KeyRule> rules;
  };

  Recent& find_recent();
  void read_options();
  bool is_alike(const Recent& recent) const;
  void begin();
  bool refresh(Recent& recent);
  bool are_separate(Recent& recent);
  void walk();
  void add_entries(std::size_t count);
  Step descend(const Step& parent, const Key& key) const;
  void apply_rules(Step& step) const;
  Leaf& add_leaf(const Value* value, const Slot* slot, Op op, std::uint32_t weight);
  Entry visit_reals(const Step& parent, Entry entry);
  void visit_entries(const Step& parent, const Dict& dict);
  void visit(Step step, const Value& value);
  const Slot* find_slot(const Step& step, const Form& form);
  Form form_of(const Step& step, const Value& value) const;
  void add_rule(const Step& parent, std::span<const Key> keys, std::unordered_set<std::uint64_t>& added);
  void take(Leaf& leaf, const Value& bare_value);
  void take_tensor(Leaf& leaf, const Tensor& tensor);
  void count_tensor(const Leaf& leaf, const Tensor& tensor);
  void check_tensor(Leaf& leaf, const Tensor& tensor);
  bool find_ties();
  [[noreturn]] void refuse(Errc code, const Value* value, const std::string& why) const;
  std::string path_text(const Value* value) const;

  Devices& devices_;
  const Request* request_ = nullptr;
  KeyTable* table_ = nullptr;
  std::array<Recent, 8> recent_;  // the first is for dicts never seen before, which may never be seen again
  std::size_t last_replaced_ = 0;
  Leaves* leaves_ = nullptr;

  std::uint64_t entries_ = 0;  // of the containers met so far, for which there are leaves to be filled
  std::size_t walked_ = 0;     // of those
  std::vector<std::pair<std::uint64_t, std::uint32_t>> rules_;  // their paths' hashes and their positions, sorted
  ByteWriter definitions_;
  std::vector<Tensor> copies_;

  // In place only.
  QuickOverlapCheck ranges_;
  std::vector<std::pair<std::size_t, std::uint64_t>> walked_tensors_;  // their positions, and their paths' hashes
  std::unordered_map<const Value*, std::uint64_t> tied_to_;
};

}  // namespace dictcomm::detail
