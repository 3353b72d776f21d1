#include "runtime/collectives/broadcast_in_place.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/collectives/reduce/overlap.hpp"
#include "runtime/device/tensor_moves.hpp"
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

/// Pairs this rank's values with the root's.
class InPlaceWriter {
 public:
  InPlaceWriter(Devices& devices, Stream stream) : devices_(devices), stream_(stream) {}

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
        if (on_host(*sources_[other]) == on_host(*sources_[tie[0]])) continue;
        throw Error(Errc::schema_mismatch,
                    fmt::format("{} is the same tensor as {}, but the root's differ; tie them on all ranks or on none",
                                describe(paths_[other]), describe(paths_[tie[0]])));
      }
    }
  }

  /// Takes all that writing needs of the device, while the ranks can still fail together.
  void prepare() {
    std::vector<const Tensor*> downloads;
    std::size_t upload_bytes = 0;
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      const Tensor& source = elements_.emplace_back(sources_[i]->as<Tensor>());
      if (source.device().is_host() && targets_[i]->device().is_host()) continue;
      queue();
      if (targets_[i]->device().is_host()) downloads.push_back(&sources_[i]->as<Tensor>());
      if (source.device().is_host()) upload_bytes += packed_size({&targets_[i], 1});
    }
    if (!queue_) return;
    const std::vector<Tensor> copies = copy_tensors(*queue_, downloads, Device());
    for (std::size_t i = 0, next = 0; i < targets_.size(); ++i) {
      if (targets_[i]->device().is_host() && !elements_[i].device().is_host()) elements_[i] = copies[next++];
    }
    queue_->reserve(0, write_back_room(upload_bytes));
  }

  void write() {
    std::vector<WriteBack> uploads;
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      const Tensor& target = *targets_[i];
      if (target.numel() == 0) continue;
      if (target.device().is_host()) {
        unpack(data_of(readable(elements_[i])), target);
      } else if (elements_[i].device().is_host()) {
        uploads.emplace_back(data_of(elements_[i]), &target);
      } else if (queue_) {
        queue_->unpack(data_of(elements_[i]), strided(target));
      }
    }
    if (queue_) {
      write_back(*queue_, uploads);
      queue_->finish();
    }
    for (const auto& [target, source] : others_) *target = *source;
  }

 private:
  Queue& queue() { return queue_ ? *queue_ : queue_.emplace(devices_.queue(stream_)); }

  Value on_host(const Value& value) {
    const auto& tensor = value.as<Tensor>();
    return tensor.device().is_host() ? tensor : copy_tensors(queue(), std::array{&tensor}, Device())[0];
  }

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

  Devices& devices_;
  Stream stream_;
  std::vector<Key> keys_;  // down to where the walk stands
  std::vector<const Tensor*> targets_;
  std::vector<const Value*> sources_;
  std::vector<Tensor> elements_;  // of the sources; on the host if their targets are
  std::optional<Queue> queue_;
  std::vector<Path> paths_;
  std::vector<std::pair<Value*, const Value*>> others_;
};

}  // namespace

void broadcast_in_place(Call& call, Gatherer& gatherer, Devices& devices, Dict& dict, const GatherOptions& options) {
  // First, so that the root's tensors arrive on the device where this rank's are.
  call.vote([&] {
    any_tensor(dict, [&devices](const Tensor& tensor) {
      if (!tensor.device().is_host()) devices.bind(tensor.device());
      return false;
    });
  });
  const auto input = [&dict]() -> const Dict& { return dict; };
  const std::vector<Dict> received =
      gatherer.run(call, input, {.stream = options.stream, .allocator = options.allocator});
  InPlaceWriter writer(devices, options.stream);
  call.vote([&] {
    if (received.empty() || call.has_joined()) return;
    writer.plan(dict, received[0]);
    writer.prepare();
  });
  writer.write();
}

}  // namespace dictcomm::detail
