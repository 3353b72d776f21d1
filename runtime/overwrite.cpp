#include "runtime/overwrite.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/device/tensor_moves.hpp"
#include "runtime/reduce/overlap.hpp"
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
  return value.kind() == Kind::tagged ? quote(value.tag()) + ' ' + tags_of(value.untagged()) : "";
}

/// Pairs this rank's values with the root's.
class Overwriter {
 public:
  /// Throws unless write() will leave `mine` equal to `roots`.
  void plan(Dict& mine, const Dict& roots) {
    match(mine, roots);
    const Overlaps overlaps = find_overlaps(targets_);
    if (overlaps.clash) {
      const auto [first, second] = *overlaps.clash;
      throw Error(Errc::invalid_argument,
                  fmt::format("{} overlaps {} in memory, so it cannot be written in place", describe(paths_[first]),
                              first == second ? "itself" : describe(paths_[second])));
    }
    for (const std::vector<std::size_t>& tie : overlaps.ties) {
      for (const std::size_t other : std::span(tie).subspan(1)) {
        if (*sources_[other] == *sources_[tie[0]]) continue;
        throw Error(Errc::schema_mismatch,
                    fmt::format("{} is the same tensor as {}, but the root's differ; tie them on all ranks or on none",
                                describe(paths_[other]), describe(paths_[tie[0]])));
      }
    }
  }

  void write(Devices& devices, Stream stream) const {
    std::optional<Queue> queue;
    std::vector<WriteBack> uploads;
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      const Tensor& target = *targets_[i];
      const auto& source = sources_[i]->as<Tensor>();
      if (target.numel() == 0) continue;
      if (target.device().is_host()) {
        unpack(data_of(readable(source)), target);
        continue;
      }
      if (!queue) queue.emplace(*devices.gpu(), stream, devices.waiter());
      if (source.device().is_host()) {
        uploads.emplace_back(data_of(source), &target);
      } else {
        queue->unpack(data_of(source), strided(target));
      }
    }
    if (queue) {
      write_back(*queue, uploads);
      queue->finish();
    }
    for (const auto& [target, source] : others_) *target = *source;
  }

 private:
  Path path() const { return Path(std::span<const Key>(keys_)); }

  [[noreturn]] void refuse_key(const Key& key, const char* where) {
    keys_.push_back(key);
    throw Error(Errc::missing_key,
                fmt::format("{} is {}; give all ranks the same keys, or use broadcast", describe(path()), where));
  }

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

  void match(const Key& key, Value& mine, const Value& roots) {
    keys_.push_back(key);
    const Kind kind = bare(mine).kind();
    const bool is_alike = kind == bare(roots).kind() && tags_of(mine) == tags_of(roots);
    if (is_alike && kind == Kind::dict) {
      match(mine.as<Dict>(), roots.as<Dict>());
    } else if (is_alike && kind == Kind::tensor && describe(bare(mine)) == describe(bare(roots))) {
      if (!mine.as<Tensor>().is_writable())
        throw Error(Errc::invalid_argument, describe(path()) + " is a view of const memory");
      targets_.push_back(&mine.as<Tensor>());
      sources_.push_back(&bare(roots));
      paths_.push_back(path());
    } else if (!holds_tensor(mine) && !holds_tensor(roots)) {
      others_.emplace_back(&mine, &roots);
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

  std::vector<Key> keys_;  // down to where the walk stands
  std::vector<const Tensor*> targets_;
  std::vector<const Value*> sources_;
  std::vector<Path> paths_;
  std::vector<std::pair<Value*, const Value*>> others_;
};

}  // namespace

void overwrite_from_root(Call& call, Gatherer& gatherer, Devices& devices, Dict& dict, Stream stream) {
  // First, so that the root's tensors arrive on the device where this rank's are.
  call.open(
      [&](ByteWriter& /*note*/) {
        any_tensor(dict, [&devices](const Tensor& tensor) {
          if (!tensor.device().is_host()) devices.bind(tensor.device());
          return false;
        });
      },
      concatenate);
  const auto input = [&dict]() -> const Dict& { return dict; };
  const std::vector<Dict> received = gatherer.run(call, input, {.stream = stream});
  Overwriter overwriter;
  call.open(
      [&](ByteWriter& /*note*/) {
        if (!received.empty() && !call.has_joined()) overwriter.plan(dict, received[0]);
      },
      concatenate);
  overwriter.write(devices, stream);
}

}  // namespace dictcomm::detail
