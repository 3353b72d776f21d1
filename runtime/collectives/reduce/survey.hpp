#pragma once
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include <dictcomm/options.hpp>

#include "base/settings.hpp"
#include "runtime/collectives/reduce/key_table.hpp"
#include "runtime/collectives/reduce/note.hpp"
#include "runtime/device/devices.hpp"

namespace dictcomm::detail {

/// One value of this rank's dict.
struct Held {
  const Slot* slot;      ///< null until the key has an id
  const Value* value;    ///< with its tags; null for Role::rule
  const void* elements;  ///< of a number or tensor: on the host, in row-major order; null if left on the device
  double weight;
  std::uint64_t hash;  ///< of its path
  Op op;
  Role role;

  bool is_weightless() const { return weight == 0 && op == Op::mean && slot->form.has_elements(); }
  bool is_only_on_device() const {
    return elements == nullptr && slot->form.has_elements() && slot->form.is_on_device();
  }
};

/// Walks this rank's dict: checks it, finds each value's id, and writes the rank's message.
class Survey {
 public:
  /// How many ranks hold each path, by its hash.
  using Holders = std::unordered_map<std::uint64_t, std::uint32_t>;
  struct Request {
    const Dict& dict;
    const ReduceOptions& options;
    const SharedSettings& limits;
    bool in_place;
    bool direct;              ///< Group::is_direct
    std::size_t eager_bytes;  ///< Group::eager_bytes
    const Holders* holders =
        nullptr;  ///< if known: of a tensor's keys, it is reduced under the one that most ranks hold
  };

  explicit Survey(Devices& devices) : devices_(devices) {}

  /// Throws for a fault in the dict or the options.
  void run(const Request& request, KeyTable& table);
  /// `flags` are further ones for its NoteHead.
  void write_note(ByteWriter& message, std::uint32_t flags = 0);
  /// Those of the keys that have no id yet.
  ByteView definitions() const { return definitions_.view(); }
  std::span<const Held> held() const { return held_; }
  /// Brings the elements of the chosen device tensors to the host, in one copy.
  void download(const std::function<bool(const Held&)>& wanted);
  /// Lets go of the copies made of strided and device tensors.
  void clear() { copies_.clear(); }

 private:
  /// Where the walk stands.
  struct Step {
    const Step* parent;
    const Key* key;
    KeyNode* node;  // null if unknown
    std::uint64_t hash;
    std::uint64_t depth;
    Op op;
    double weight;

    std::vector<Key> keys() const;
    bool is_at(std::span<const Key> path) const;
  };

  void check_options();
  void walk();
  void add_entries(std::size_t count);
  Step descend(const Step& parent, const Key& key) const;
  void apply_rules(Step& step) const;
  void visit(const Step& parent, const Key& key, const Value& value);
  void visit_general(Step& step, const Value& value);
  void describe_tensor(const Step& step, const Value& value, Form& form);
  void hold(const Step& step, const Value* value, const void* elements, Form& form);
  void hold_rule(const Step& parent, std::span<const Key> keys);
  bool find_ties();
  void read_elements(bool rides);
  void find_non_finite();
  [[noreturn]] void refuse(Errc code, const Value* value, const std::string& why) const;
  std::string path_text(const Value* value) const;

  Devices& devices_;
  const Request* request_ = nullptr;
  KeyTable* table_ = nullptr;
  std::vector<Held> held_;
  std::vector<std::size_t> tensors_;  // positions in held_
  std::uint64_t entries_ = 0;
  std::uint64_t tensor_bytes_ = 0;
  bool any_on_device_ = false;
  std::vector<std::pair<std::uint64_t, const KeyRule*>> rules_;  // by path hash
  std::unordered_map<const Value*, std::uint64_t> tied_to_;
  std::vector<Tensor> copies_;
  ByteWriter definitions_;
};

}  // namespace dictcomm::detail
