#pragma once
#include <cstdint>
#include <deque>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include <dictcomm/detail/byte_stream.hpp>
#include <dictcomm/op.hpp>
#include <dictcomm/value.hpp>

#include "base/hash.hpp"

namespace dictcomm::detail {

enum class Category : std::uint8_t {
  null,  ///< an empty list too
  rule,  ///< no value: it carries the weight of the keys beneath a path, for Missing::zero
  dict,
  list,
  number,  ///< a scalar or a one-element real tensor
  tensor,
  tied  ///< in place: the very same view as another key
};

/// All that the ranks must know of a value before they can reduce it.
struct Form {
  /// What every value has, small enough to compare at once.
  struct Head {
    Category category = Category::null;
    std::uint8_t op_code = 0;
    std::uint8_t dtype_code = 0;
    std::uint8_t flags = 0;
    friend bool operator==(Head a, Head b) {
      return std::bit_cast<std::uint32_t>(a) == std::bit_cast<std::uint32_t>(b);
    }
  };
  static constexpr std::uint8_t kTensor = 1;
  static constexpr std::uint8_t kOnDevice = 2;
  static constexpr std::uint8_t kTagged = 4;

  Category category() const { return head.category; }
  bool is_value() const { return category() > Category::rule; }
  bool is_tensor() const { return (head.flags & kTensor) != 0; }
  bool has_elements() const { return category() == Category::number || category() == Category::tensor; }
  bool is_on_device() const { return (head.flags & kOnDevice) != 0; }
  Op op() const { return static_cast<Op>(head.op_code); }
  DType dtype() const { return static_cast<DType>(head.dtype_code); }
  friend bool operator==(const Form&, const Form&) = default;

  Head head{};
  std::uint64_t extent = 0;  ///< a list's length, a tensor's elements, or the path hash of the key that it is tied to
  Shape shape{};
  std::vector<std::string> tags{};  ///< outermost first
};

inline Form::Head head_of(Category category, Op op, DType dtype) {
  return {category, static_cast<std::uint8_t>(op), static_cast<std::uint8_t>(dtype), 0};
}

struct Slot;

/// A path that some rank has used. `key`, `parent` and `hash` never change, so results may keep reading them.
struct KeyNode {
  KeyNode(const Key& own_key, KeyNode* above, std::uint64_t path_hash) : key(own_key), parent(above), hash(path_hash) {}

  const Key key;
  KeyNode* const parent;
  const std::uint64_t hash;
  const Slot* first = nullptr;
  const Slot* recent = nullptr;  ///< the last slot looked up here
  std::uint64_t visit = 0;       ///< `field` holds while this is the table's latest visit
  std::uint32_t field = 0;

  Path path() const;
};

inline std::uint64_t child_hash(std::uint64_t parent_hash, const Key& key) { return mix_hash(parent_hash, key.hash()); }
std::uint64_t path_hash(std::span<const Key> keys);

/// A path with a form. Its id stands for both on the wire.
struct Slot {
  Slot(std::uint32_t number, KeyNode* at, const Form& its) : id(number), node(at), form(its) {}

  std::uint32_t id;
  mutable std::uint32_t entry = 0;  ///< in some plan; in the marked one while `visit` is the table's latest
  mutable std::uint64_t visit = 0;
  KeyNode* node;
  const Form& form;  ///< shared by all slots that have it, so it stays in the cache
};

/// The ids that the ranks share. It only grows, and only by definitions that all ranks apply in the same order.
class KeyTable {
 public:
  static constexpr std::uint32_t kMaxSlots = 1U << 28;

  /// The nodes, by the hashes of their paths.
  struct Index {
    /// Null if unknown, and then it is where the node belongs.
    KeyNode*& find(const KeyNode* parent, const Key& key, std::uint64_t hash) const {
      const std::size_t mask = nodes.size() - 1;
      std::size_t at = hash & mask;
      while (nodes[at] != nullptr && (nodes[at]->parent != parent || nodes[at]->key != key)) at = (at + 1) & mask;
      return nodes[at];
    }
    /// Whether find() is likely to miss the processor's caches, unless prefetch() has come before it.
    bool is_large() const { return nodes.size() > 8192; }
    void prefetch(std::uint64_t hash) const {
      __builtin_prefetch(static_cast<const void*>(&nodes[hash & (nodes.size() - 1)]));
    }

    std::span<KeyNode*> nodes;
  };

  KeyTable();

  KeyNode& root() { return nodes_.front(); }
  /// It lasts until the next define().
  Index index() { return {index_}; }
  const Slot* find(KeyNode& node, const Form& form);
  const Slot& slot(std::uint32_t id) const {
    if (id >= by_id_.size()) throw_corrupt("a message uses a key that was never announced");
    return *by_id_[id];
  }
  std::size_t size() const { return by_id_.size(); }
  /// Starts a pass over some nodes or slots, which can then be marked without clearing the others.
  std::uint64_t begin_visit() { return ++visits_; }

  static void write_definition(std::span<const Key> path, const Form& form, ByteWriter& out);
  /// A Merge: the left's definitions, then those that only the right has.
  static void merge_definitions(ByteView left, ByteView right, ByteWriter& out);
  void define(ByteView definitions, std::uint64_t max_depth);

 private:
  struct FormHash {
    std::size_t operator()(const Form& form) const;
  };

  KeyNode& add_child(KeyNode& parent, const Key& key);

  std::deque<KeyNode> nodes_;
  std::uint64_t visits_ = 0;
  std::vector<KeyNode*> index_;  // open addressing, at most a quarter full
  std::unordered_set<Form, FormHash> forms_;
  std::deque<Slot> slots_;
  std::vector<const Slot*> by_id_;
  std::unordered_multimap<std::uint64_t, const Slot*> by_form_;  // all but each node's first
};

}  // namespace dictcomm::detail
