#include "runtime/collectives/outline.hpp"

#include <fmt/format.h>

#include "runtime/collectives/reduce/overlap.hpp"
#include "serialization/describe.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

using Kind = Value::Kind;

bool holds_tensor(const Value& value) {
  return any_tensor(value, [](const Tensor& /*tensor*/) { return true; });
}

std::string tags_of(const Value& value) {
  check_stack();
  return value.kind() == Kind::tagged ? quote(value.tag()) + ' ' + tags_of(value.untagged()) : "";
}

void replace_tensors(Dict& dict, Tensor (*replacement)(const Tensor&)) {
  for (const Tensor* tensor : tensors_of(dict)) const_cast<Tensor&>(*tensor) = replacement(*tensor);
}

class Matcher {
 public:
  explicit Matcher(Match& found) : found_(found) {}

  void match(Dict& mine, const Dict& roots) {
    for (const auto& [key, value] : roots) {
      Value* target = mine.find(key);
      if (target == nullptr) refuse_key(key, "missing, but the root has it");
      match(key, *target, value);
    }
    for (const auto& entry : mine) {
      if (!roots.contains(entry.key)) refuse_key(entry.key, "there, but the root lacks it");
    }
  }

 private:
  Path path() const { return Path(std::span<const Key>(keys_)); }

  [[noreturn]] void refuse_key(const Key& key, const char* where) {
    keys_.push_back(key);
    throw Error(Errc::missing_key,
                fmt::format("{} is {}; give all ranks the same keys, or use broadcast", describe(path()), where));
  }

  void match(const Key& key, Value& mine, const Value& roots) {
    keys_.push_back(key);
    const Kind kind = bare(mine).kind();
    const bool is_alike = kind == bare(roots).kind() && tags_of(mine) == tags_of(roots);
    if (is_alike && kind == Kind::dict) {
      match(mine.as<Dict>(), roots.as<Dict>());
    } else if (is_alike && kind == Kind::tensor && describe(bare(mine)) == describe(bare(roots))) {
      if (!mine.as<Tensor>().is_writable())
        throw Error(Errc::invalid_argument, describe(path()) + " is a view of const memory");
      found_.targets.push_back(&mine.as<Tensor>());
      found_.paths.push_back(path());
    } else if (!holds_tensor(mine) && !holds_tensor(roots)) {
      found_.replacements.emplace_back(&mine, &roots);
    } else if (is_alike && kind == Kind::list && mine.as<List>().size() == roots.as<List>().size()) {
      for (std::size_t i = 0; i < mine.as<List>().size(); ++i) match(i, mine.as<List>()[i], roots.as<List>()[i]);
    } else {
      throw Error(
          Errc::schema_mismatch,
          fmt::format("{} is {}, but the root's is {}; give it one type and shape, or use broadcast", describe(path()),
                      tags_of(mine) + describe(bare(mine)), tags_of(roots) + describe(bare(roots))));
    }
    keys_.pop_back();
  }

  Match& found_;
  std::vector<Key> keys_;  // down to where the walk stands
};

}  // namespace

std::vector<const Tensor*> tensors_of(const Dict& dict) {
  std::vector<const Tensor*> tensors;
  any_tensor(dict, [&tensors](const Tensor& tensor) {
    tensors.push_back(&tensor);
    return false;
  });
  return tensors;
}

Dict write_outline(const Dict& dict) {
  Dict outline = dict;
  replace_tensors(outline, [](const Tensor& tensor) {
    std::vector<std::int64_t> numbers(tensor.shape().begin(), tensor.shape().end());
    numbers.push_back(static_cast<std::int64_t>(tensor.dtype()));
    return Tensor::from(std::move(numbers));
  });
  return outline;
}

void read_outline(Dict& outline) {
  replace_tensors(outline, [](const Tensor& tensor) {
    alignas(16) static constexpr std::byte kElement[16]{};
    if (tensor.dtype() != DType::i64 || !tensor.device().is_host() || tensor.numel() - 1 > kMaxDimensions)
      throw_corrupt("an outline holds a tensor of no known form");
    const std::span<const std::int64_t> numbers = tensor.data<const std::int64_t>();
    const auto shape = numbers.first(numbers.size() - 1);
    if (static_cast<std::uint64_t>(numbers.back()) >= kDTypeCount || !element_count(shape))
      throw_corrupt("an outline holds a tensor of no known form");
    return Tensor::view(kElement, static_cast<DType>(numbers.back()), shape, std::vector<std::int64_t>(shape.size()));
  });
}

Match::Match(Dict& mine, const Dict& outline) {
  Matcher(*this).match(mine, outline);
  const Overlaps overlaps = find_overlaps(targets);
  if (overlaps.clash) {
    const auto [first, second] = *overlaps.clash;
    throw Error(Errc::invalid_argument,
                fmt::format("{} overlaps {} in memory, so it cannot be written in place", describe(paths[first]),
                            first == second ? "itself" : describe(paths[second])));
  }
  for (const std::vector<std::size_t>& tie : overlaps.ties) {
    for (const std::size_t other : std::span(tie).subspan(1)) ties.emplace_back(tie[0], other);
  }
}

}  // namespace dictcomm::detail
