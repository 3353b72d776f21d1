#include "runtime/collectives/schema.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "serialization/describe.hpp"
#include "serialization/frame.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm {

struct detail::SchemaEntries {
  struct Entry {
    Path path;
    std::vector<Answer> types;  // without null
    bool is_leaf = false;
  };

  const Entry* find(const Path& path) const {
    const auto found = index.find(describe(path));
    return found == index.end() ? nullptr : &entries[found->second];
  }

  std::vector<Entry> entries;
  std::unordered_map<std::string, std::size_t> index;
};

namespace detail {
namespace {

/// Each value as its depth, its key and its type, parents first.
void outline(const Dict& dict, std::uint64_t depth, const SharedSettings& limits, std::uint64_t& entries,
             ByteWriter& out) {
  if (depth >= limits.max_depth) throw_too_deep(limits.max_depth);
  entries += dict.size();
  if (entries > limits.max_entries) throw_too_many(limits.max_entries);
  for (const auto& [key, value] : dict) {
    const bool is_dict = bare(value).kind() == Value::Kind::dict;
    out.put_count(depth);
    put_key(out, key);
    out.put_text(bare(value).is_null() ? "" : describe(value));
    out.put(!is_dict || value.as<Dict>().empty());
    if (is_dict) outline(value.as<Dict>(), depth + 1, limits, entries, out);
  }
}

void add_outline(SchemaEntries& schema, ByteReader reader, int rank) {
  std::vector<Key> keys;
  while (reader.left() != 0) {
    const std::uint64_t depth = reader.get_count();
    if (depth > keys.size()) throw_corrupt("a key has no parent");
    keys.erase(keys.begin() + static_cast<std::ptrdiff_t>(depth), keys.end());
    keys.push_back(get_key(reader));
    const Path path{std::span<const Key>(keys)};
    const auto [found, is_new] = schema.index.emplace(describe(path), schema.entries.size());
    if (is_new) schema.entries.push_back({path, {}});
    SchemaEntries::Entry& entry = schema.entries[found->second];
    const std::string_view type = reader.get_text();
    entry.is_leaf |= reader.get_enum(true);
    if (type.empty()) continue;
    const auto answer =
        std::find_if(entry.types.begin(), entry.types.end(), [type](const Answer& g) { return g.text == type; });
    (answer != entry.types.end() ? *answer : entry.types.emplace_back(Answer{std::string(type), {}}))
        .ranks.push_back(rank);
  }
}

}  // namespace

Schema agree(Call& call, const Dict& dict) {
  const auto describe_mine = [&](ByteWriter& message) {
    ByteWriter mine;
    std::uint64_t entries = 0;
    outline(dict, 0, call.group().settings(), entries, mine);
    message.put_block(mine.view());
  };
  auto schema = std::make_shared<SchemaEntries>();
  int rank = 0;
  for (const ByteView payload : call.open(describe_mine, concatenate)) {
    for (ByteReader reader(payload); reader.left() != 0;) add_outline(*schema, ByteReader(reader.get_block()), rank++);
  }
  return Schema(std::move(schema));
}

}  // namespace detail

std::vector<Path> Schema::keys() const {
  std::vector<Path> paths;
  if (!entries_) return paths;
  for (const auto& entry : entries_->entries) {
    if (entry.is_leaf) paths.push_back(entry.path);
  }
  return paths;
}

std::string Schema::type(const Path& path) const {
  const auto* entry = entries_ ? entries_->find(path) : nullptr;
  if (entry == nullptr) throw Error(Errc::missing_key, "no rank has the key " + detail::describe(path));
  if (entry->types.empty()) return "null";
  return entry->types.size() == 1 ? entry->types[0].text : detail::contrast(entry->types);
}

std::vector<int> Schema::holders(const Path& path) const {
  const auto* entry = entries_ ? entries_->find(path) : nullptr;
  return entry != nullptr ? detail::members(entry->types) : std::vector<int>();
}

}  // namespace dictcomm
