#include "runtime/collectives/broadcast_in_place.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "runtime/collectives/outline.hpp"
#include "runtime/collectives/slices.hpp"
#include "runtime/device/tensor_moves.hpp"
#include "serialization/describe.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {
namespace {

using Tie = std::pair<std::size_t, std::size_t>;

bool is_on_host(const Tensor* tensor) { return tensor->device().is_host(); }

/// Writes the root's slices into this rank's, wherever each lies.
class ChunkWriter {
 public:
  ChunkWriter(const Dict& received, std::span<const Tensor> targets) : targets_(targets) {
    for (const Tensor* source : tensors_of(received)) sources_.push_back(*source);
    const auto is_alike = [](const Tensor& a, const Tensor& b) {
      return a.dtype() == b.dtype() && a.shape() == b.shape();
    };
    if (!std::ranges::equal(sources_, targets, is_alike))
      throw_corrupt("a chunk is not the one that its outline promised");
  }

  /// Takes all that writing needs of the device.
  void prepare(Devices& devices, Stream stream) {
    std::vector<const Tensor*> downloads;
    std::size_t upload_bytes = 0;
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      if (is_on_host(&sources_[i]) && is_on_host(&targets_[i])) continue;
      if (!queue_) queue_.emplace(devices.queue(stream));
      if (is_on_host(&targets_[i])) downloads.push_back(&sources_[i]);
      if (is_on_host(&sources_[i])) upload_bytes += round_up(targets_[i].byte_size(), kAlignment);
    }
    if (!queue_) return;
    const std::vector<Tensor> copies = copy_tensors(*queue_, downloads, Device());
    for (std::size_t i = 0; i < copies.size(); ++i) sources_[downloads[i] - sources_.data()] = copies[i];
    queue_->reserve(0, write_back_room(upload_bytes));
  }

  void write() {
    std::vector<WriteBack> uploads;
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      if (is_on_host(&targets_[i])) {
        unpack(data_of(sources_[i]), targets_[i]);
      } else if (is_on_host(&sources_[i])) {
        uploads.emplace_back(data_of(sources_[i]), &targets_[i]);
      } else if (queue_) {
        queue_->unpack(data_of(sources_[i]), strided(targets_[i]));
      }
    }
    if (!queue_) return;
    write_back(*queue_, uploads);
    queue_->finish();
  }

 private:
  std::vector<Tensor> sources_;
  std::span<const Tensor> targets_;
  std::optional<Queue> queue_;
};

class InPlaceBroadcast {
 public:
  InPlaceBroadcast(Call& call, Exchange& exchange, Devices& devices, const GatherOptions& options)
      : call_(call), exchange_(exchange), devices_(devices), options_{.stream = options.stream} {}

  void run(Dict& dict) {
    std::vector<Dict> outline;
    std::vector<Dict> received =
        exchange_.run(call_, [&] { return std::span(&outline.emplace_back(write_outline(dict)), 1); }, {});
    if (!is_root()) read_outline(received.at(0));
    agree(dict, is_root() ? dict : received[0]);
    stream();
    for (std::size_t i = 0; match_ && i < match_->replacements.size(); ++i)
      *match_->replacements[i].first = *match_->replacements[i].second;
  }

 private:
  bool is_root() const { return call_.group().rank() == call_.identity().root; }
  std::size_t chunk_bytes() const { return 4 * call_.group().settings().chunk_bytes; }

  /// Throws on all ranks unless each can take the root's values.
  void agree(Dict& dict, const Dict& roots) {
    const auto match = [&](ByteWriter& message) {
      tensors_ = tensors_of(call_.has_joined() ? roots : dict);
      if (!is_root() && !call_.has_joined()) tensors_ = match_.emplace(dict, roots).targets;
      for (const Tensor* tensor : tensors_) {
        if (!is_on_host(tensor)) devices_.bind(tensor->device());
      }
      message.put(!std::ranges::all_of(tensors_, is_on_host));
      message.put_count(match_ ? match_->ties.size() : 0);
      for (std::size_t i = 0; match_ && i < match_->ties.size(); ++i) put_tie(message, match_->ties[i]);
    };
    std::set<Tie> ties;
    for (const ByteView payload : call_.open(match, concatenate)) {
      for (ByteReader reader(payload); reader.left() != 0;) {
        any_on_device_ |= reader.get_enum(true);
        for (std::uint64_t count = reader.get_count(); count > 0; --count) ties.insert(get_tie(reader));
      }
    }
    if (!ties.empty()) check_ties(ties);
  }

  static void put_tie(ByteWriter& message, const Tie& tie) {
    message.put_count(tie.first);
    message.put_count(tie.second);
  }

  Tie get_tie(ByteReader& reader) const {
    const Tie tie{reader.get_count(), reader.get_count()};
    if (std::max(tie.first, tie.second) >= tensors_.size()) throw_corrupt("a rank has tied tensors that are not there");
    return tie;
  }

  /// Tensors that are one on some rank must be equal on the root.
  void check_ties(const std::set<Tie>& ties) {
    const auto compare = [&](ByteWriter& message) {
      for (const Tie& tie : ties) {
        if (is_root() && !are_equal(*tensors_[tie.first], *tensors_[tie.second])) put_tie(message, tie);
      }
    };
    std::set<Tie> unequal;
    for (const ByteView payload : call_.open(compare, concatenate)) {
      for (ByteReader reader(payload); reader.left() != 0;) unequal.insert(get_tie(reader));
    }
    if (unequal.empty()) return;
    call_.vote([&] {
      for (std::size_t i = 0; match_ && i < match_->ties.size(); ++i) {
        const auto [first, other] = match_->ties[i];
        if (!unequal.contains({first, other})) continue;
        throw Error(Errc::schema_mismatch,
                    fmt::format("{} is the same tensor as {}, but the root's differ; tie them on all ranks or on none",
                                describe(match_->paths[other]), describe(match_->paths[first])));
      }
    });
  }

  bool are_equal(const Tensor& a, const Tensor& b) {
    if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
    if (a.raw_data() == b.raw_data() && a.device() == b.device() && a.strides() == b.strides()) return true;
    const auto on_host = [this](const Tensor& slice) -> Value {
      if (is_on_host(&slice)) return slice;
      Queue queue = devices_.queue(options_.stream);
      return copy_tensors(queue, std::array{&slice}, Device())[0];
    };
    const Tensor* const both[] = {&a, &b};
    Slicer left({&both[0], 1}, chunk_bytes());
    Slicer right({&both[1], 1}, chunk_bytes());
    for (std::vector<Tensor> slices = left.next(); !slices.empty(); slices = left.next()) {
      if (on_host(slices[0]) != on_host(right.next()[0])) return false;
    }
    return true;
  }

  void stream() {
    Slicer slicer(tensors_, chunk_bytes());
    bool has_written = false;
    try {
      for (std::vector<Tensor> slices = slicer.next(); !slices.empty(); slices = slicer.next()) {
        broadcast_chunk(slices);
        has_written = true;
      }
    } catch (const Error&) {
      if (has_written) call_.take_back_rejection();  // a recoverable error would say that the dict is as it was
      throw;
    }
  }

  void broadcast_chunk(std::span<const Tensor> slices) {
    Dict chunk;
    for (std::size_t i = 0; is_root() && i < slices.size(); ++i) chunk[i] = slices[i];
    const std::vector<Dict> received = exchange_.run(call_, {&chunk, 1}, options_, Content::chunk);
    std::optional<ChunkWriter> writer;
    if (match_) writer.emplace(received.at(0), slices);
    const auto prepare = [&] {
      if (writer) writer->prepare(devices_, options_.stream);
    };
    any_on_device_ ? call_.vote(prepare) : prepare();
    if (writer) writer->write();
  }

  Call& call_;
  Exchange& exchange_;
  Devices& devices_;
  const GatherOptions options_;
  std::optional<Match> match_;          // on the ranks that are written to
  std::vector<const Tensor*> tensors_;  // this rank's own, or the outline's if it has joined
  bool any_on_device_ = false;
};

}  // namespace

void broadcast_in_place(Call& call, Exchange& exchange, Devices& devices, Dict& dict, const GatherOptions& options) {
  InPlaceBroadcast(call, exchange, devices, options).run(dict);
}

}  // namespace dictcomm::detail
