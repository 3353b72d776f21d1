#include "runtime/collectives/reduce/key_table.hpp"

#include <algorithm>
#include <unordered_set>

#include "base/arithmetic.hpp"
#include "serialization/frame.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

std::uint64_t form_hash(std::uint64_t seed, const Form& form) {
  std::uint64_t hash = mix_hash(mix_hash(seed, std::bit_cast<std::uint32_t>(form.head)), form.extent);
  for (const std::int64_t extent : form.shape) hash = mix_hash(hash, static_cast<std::uint64_t>(extent));
  for (const std::string& tag : form.tags) hash = mix_hash(hash, hash_bytes(bytes_of(tag)));
  return hash;
}

Form read_form(ByteReader& reader) {
  Form form;
  form.head = reader.get<Form::Head>();
  form.extent = reader.get_count();
  const std::uint64_t dimensions = reader.get_count();
  if (dimensions > kMaxDimensions) throw_corrupt("a tensor has too many dimensions");
  std::int64_t extents[kMaxDimensions];
  const std::span<std::int64_t> shape(extents, dimensions);
  for (std::int64_t& extent : shape) extent = static_cast<std::int64_t>(reader.get_count());
  if (dimensions != 0) form.shape = Shape(shape);
  while (reader.left() != 0) form.tags.emplace_back(reader.get_text());

  const bool is_ordered = form.op() != Op::sum && form.op() != Op::mean && form.op() != Op::product;
  if (form.category() > Category::tied || form.op() > kLastOp || form.head.dtype_code >= kDTypeCount ||
      (form.has_elements() && element_count(shape) != form.extent) ||
      (form.category() == Category::number && form.extent != 1) ||
      (form.has_elements() && is_bitwise(form.op()) && !is_integral(form.dtype())) ||
      (is_complex(form.dtype()) && (is_ordered || form.category() == Category::number))) {
    throw_corrupt("a key was announced with an impossible type");
  }
  return form;
}

}  // namespace

Path KeyNode::path() const {
  std::vector<Key> keys;
  for (const KeyNode* node = this; node->parent != nullptr; node = node->parent) keys.push_back(node->key);
  std::reverse(keys.begin(), keys.end());
  return Path(std::span<const Key>(keys));
}

std::uint64_t path_hash(std::span<const Key> keys) {
  std::uint64_t hash = 0;
  for (const Key& key : keys) hash = child_hash(hash, key);
  return hash;
}

std::size_t KeyTable::FormHash::operator()(const Form& form) const { return form_hash(0, form); }

KeyTable::KeyTable() : index_(256) { nodes_.emplace_back(0, nullptr, 0); }

const Slot* KeyTable::find(KeyNode& node, const Form& form) {
  if (node.recent == nullptr || node.recent->form == form) return node.recent;
  if (node.first->form == form) return node.recent = node.first;
  for (auto [entry, end] = by_form_.equal_range(form_hash(node.hash, form)); entry != end; ++entry) {
    if (entry->second->node == &node && entry->second->form == form) return node.recent = entry->second;
  }
  return nullptr;
}

void KeyTable::write_definition(std::span<const Key> path, const Form& form, ByteWriter& out) {
  const std::size_t start = out.size();
  out.put(std::uint64_t{0});
  out.put_count(path.size());
  for (const Key& key : path) put_key(out, key);
  out.put(form.head);
  out.put_count(form.extent);
  out.put_count(form.shape.size());
  for (const std::int64_t extent : form.shape) out.put_count(static_cast<std::uint64_t>(extent));
  for (const std::string& tag : form.tags) out.put_text(tag);
  const std::uint64_t length = out.size() - start - sizeof length;
  std::memcpy(out.data() + start, &length, sizeof length);
}

void KeyTable::merge_definitions(ByteView left, ByteView right, ByteWriter& out) {
  std::unordered_set<std::string_view> seen;
  for (const ByteView side : {left, right}) {
    for (ByteReader reader(side); reader.left() != 0;) {
      const ByteView definition = reader.take(reader.get<std::uint64_t>());
      if (!seen.insert(text_of(definition)).second) continue;
      out.put(std::uint64_t{definition.size()});
      out.append(definition);
    }
  }
}

void KeyTable::define(ByteView definitions, std::uint64_t max_depth) {
  for (ByteReader all(definitions); all.left() != 0;) {
    ByteReader reader(all.take(all.get<std::uint64_t>()));
    const std::uint64_t depth = reader.get_count();
    if (depth == 0 || depth > max_depth) throw_corrupt("a key was announced at an impossible depth");
    KeyNode* node = &root();
    for (std::uint64_t i = 0; i < depth; ++i) node = &add_child(*node, get_key(reader));
    Form form = read_form(reader);
    if (form.tags.size() > max_depth) throw_corrupt("a key was announced at an impossible depth");
    if (find(*node, form) != nullptr) continue;
    if (size() == kMaxSlots) throw_too_many(kMaxSlots);
    const bool is_like_last = !slots_.empty() && slots_.back().form == form;
    const Form& shared = is_like_last ? slots_.back().form : *forms_.insert(std::move(form)).first;
    const Slot* slot = &slots_.emplace_back(static_cast<std::uint32_t>(size()), node, shared);
    by_id_.push_back(slot);
    if (node->first == nullptr) {
      node->first = slot;
    } else {
      by_form_.emplace(form_hash(node->hash, slot->form), slot);
    }
    node->recent = slot;
  }
}

KeyNode& KeyTable::add_child(KeyNode& parent, const Key& key) {
  if (4 * nodes_.size() > index_.size()) {
    index_.assign(2 * index_.size(), nullptr);
    for (KeyNode& node : nodes_) {
      if (node.parent != nullptr) index().find(node.parent, node.key, node.hash) = &node;
    }
  }
  const std::uint64_t hash = child_hash(parent.hash, key);
  KeyNode*& child = index().find(&parent, key, hash);
  if (child == nullptr) child = &nodes_.emplace_back(key, &parent, hash);
  return *child;
}

}  // namespace dictcomm::detail
