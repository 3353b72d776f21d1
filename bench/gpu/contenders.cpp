#include "bench/gpu/contenders.hpp"

#include <fmt/format.h>

#include <dictcomm/detail/byte_stream.hpp>

#include <algorithm>
#include <cstring>

#include "transports/cuda/queue.hpp"

namespace dictcomm::bench {
namespace {

using Kind = GpuWorkload::Kind;

constexpr std::size_t kAllocatorAlignment = 512;  // PyTorch's
constexpr std::size_t kVectorBytes = 16;

std::size_t aligned(std::size_t size, std::size_t to) { return (size + to - 1) / to * to; }

/// Where each field starts, and last where they all end.
std::vector<std::size_t> offsets_of(const GpuWorkload& workload, int rank, std::size_t alignment) {
  std::vector<std::size_t> offsets;
  std::size_t end = 0;
  for (const Field& field : workload.layouts[rank]) {
    offsets.push_back(aligned(end, std::max(alignment, item_size(workload.dtype(field)))));
    end = offsets.back() + workload.bytes(field);
  }
  offsets.push_back(end);
  return offsets;
}

std::size_t largest_extent(const GpuWorkload& workload, std::size_t alignment) {
  std::size_t largest = 0;
  for (int rank = 0; rank < std::ssize(workload.layouts); ++rank)
    largest = std::max(largest, offsets_of(workload, rank, alignment).back());
  return aligned(largest, kVectorBytes);
}

/// Holds this rank's input in device memory, and checks results wherever they lie.
class OnDevice : public Contender {
 public:
  OnDevice(Rig& on, const GpuWorkload& work, std::size_t alignment, bool ragged)
      : rig(on),
        workload(work),
        layout(workload.layouts[rig.rank]),
        offsets(offsets_of(workload, rig.rank, alignment)),
        extent(largest_extent(workload, alignment)),
        memory(device_buffer(extent)),
        ragged_(ragged) {
    input = views(rig.rank, memory.get(), offsets);
  }

  void prepare(int step) final {
    std::byte* image = rig.readback(extent);
    for (int i = 0; i < std::ssize(layout); ++i) {
      if (workload.has_losses()) {
        *reinterpret_cast<double*>(image + offsets[i]) = loss_value(i, rig.rank, step);
      } else {
        fill(layout[i], rig.rank, step, {image + offsets[i], layout[i].bytes()});
      }
    }
    rig.copy(memory.get(), image, extent);
    rig.finish();
    if (!ragged_) return;
    held_ = held_losses(true, rig.rank, step);
    input = views(rig.rank, memory.get(), offsets);
  }

  std::size_t count_wrong(int step) final {
    const std::vector<Dict>& dicts = results();
    const int expected_dicts = workload.kind == Kind::gather ? rig.size : 1;
    if (std::ssize(dicts) != expected_dicts) throw std::runtime_error("a result has the wrong number of dicts");
    std::size_t wrong = 0;
    for (int rank = 0; rank < expected_dicts; ++rank) wrong += count_wrong_in(dicts[rank], rank, step);
    return wrong;
  }

 protected:
  /// One dict for a reduction, and each rank's for a gather.
  virtual const std::vector<Dict>& results() = 0;

  bool holds(std::size_t field) const { return field >= kLossCount || (held_ >> field & 1) != 0; }

  Dict views(int rank, std::byte* base, const std::vector<std::size_t>& starts) const {
    Dict dict;
    for (std::size_t i = 0; i < workload.layouts[rank].size(); ++i) {
      const Field& field = workload.layouts[rank][i];
      if (!holds(i)) continue;
      (field.image ? dict[*field.image][field.name] : dict[field.name]) =
          Tensor::view(base + starts[i], workload.dtype(field), field.shape, {}, Device::cuda(rig.device));
    }
    return dict;
  }

  Rig& rig;
  const GpuWorkload& workload;
  const Layout& layout;
  std::vector<std::size_t> offsets;
  std::size_t extent;  ///< enough for any rank's input
  Buffer memory;
  Dict input;

 private:
  std::size_t count_wrong_in(const Dict& dict, int rank, int step) {
    const Layout& fields = workload.layouts[rank];
    const std::vector<std::size_t> starts = offsets_of(workload, rank, 1);
    std::byte* image = rig.readback(starts.back());
    std::memset(image, 0, starts.back());  // no value is zero, so a tensor that is not read back is wholly wrong
    std::size_t keys = top_level_keys(fields);
    for (int i = 0; i < std::ssize(fields); ++i) {
      const Field& field = fields[i];
      if (ragged_ && expected_loss(i, true, rig.size, step).holders == 0) {
        --keys;
        continue;
      }
      const auto& tensor = (field.image ? dict.at(*field.image).at(field.name) : dict.at(field.name)).as<Tensor>();
      if (tensor.dtype() != workload.dtype(field) || tensor.shape() != Shape(field.shape)) continue;
      if (tensor.device().is_host()) {
        std::memcpy(image + starts[i], tensor.raw_data(), tensor.byte_size());
      } else {
        rig.copy(image + starts[i], tensor.raw_data(), tensor.byte_size());
      }
    }
    rig.finish();

    std::size_t wrong = dict.size() != keys;
    for (int i = 0; i < std::ssize(fields); ++i) {
      const std::span data(image + starts[i], workload.bytes(fields[i]));
      if (workload.has_losses()) {
        wrong += *reinterpret_cast<const double*>(data.data()) != expected_loss(i, ragged_, rig.size, step).value;
      } else if (workload.kind == Kind::grads) {
        wrong += count_wrong_sums(fields[i], rig.size, step, data);
      } else {
        wrong += bench::count_wrong(fields[i], rank, step, data);
      }
    }
    return wrong;
  }

  bool ragged_;
  std::uint32_t held_ = ~0U;
};

class WithDictcomm final : public OnDevice {
 public:
  WithDictcomm(Rig& on, const GpuWorkload& work, Communicator& comm)
      : OnDevice(on, work, kAllocatorAlignment, work.kind == Kind::ragged), comm_(comm) {}

  void call() override {
    results_.clear();
    if (workload.kind == Kind::gather) {
      results_ = comm_.all_gather(input, {.stream = rig.stream});
    } else if (workload.kind == Kind::grads) {
      comm_.all_reduce_in_place(input, {.stream = rig.stream, .stream_ordered = true});
    } else {
      results_.push_back(comm_.all_reduce(input, {.stream = rig.stream, .stream_ordered = true}).values);
    }
    rig.finish();
  }

 private:
  const std::vector<Dict>& results() override {
    if (workload.kind == Kind::grads) results_.assign(1, views(rig.rank, memory.get(), offsets));
    return results_;
  }

  Communicator& comm_;
  std::vector<Dict> results_;
};

class BareNccl final : public OnDevice {
 public:
  BareNccl(Rig& on, const GpuWorkload& work, const Nccl& nccl) : OnDevice(on, work, 1, false), nccl_(nccl) {
    if (workload.kind != Kind::gather) {
      results_.push_back(views(rig.rank, memory.get(), offsets));
      return;
    }
    all_ = device_buffer(extent * rig.size);
    for (int rank = 0; rank < rig.size; ++rank)
      results_.push_back(views(rank, all_.get() + extent * rank, offsets_of(workload, rank, 1)));
  }

  void call() override {
    if (workload.kind == Kind::gather) {
      nccl_.all_gather(memory.get(), all_.get(), extent);
    } else {
      nccl_.all_reduce(memory.get(), offsets.back(), workload.dtype(layout[0]));
    }
    rig.finish();
  }

 private:
  const std::vector<Dict>& results() override { return results_; }

  const Nccl& nccl_;
  Buffer all_;
  std::vector<Dict> results_;
};

class PackedNccl final : public OnDevice {
 public:
  PackedNccl(Rig& on, const GpuWorkload& work, const Nccl& nccl)
      : OnDevice(on, work, kAllocatorAlignment, false),
        nccl_(nccl),
        flat_offsets_(offsets_of(workload, rig.rank, 1)),
        flat_(device_buffer(extent)),
        all_(device_buffer(workload.kind == Kind::gather ? extent * rig.size : 1)),
        sizes_(device_buffer(sizeof(std::size_t) * (rig.size + 1))),
        host_sizes_(pinned_buffer(sizeof(std::size_t) * rig.size)) {}

  void call() override {
    detail::Queue queue(detail::Gpu::open(Device::cuda(rig.device)), rig.stream);
    for (std::size_t i = 0; i < layout.size(); ++i)
      queue.move(memory.get() + offsets[i], flat_.get() + flat_offsets_[i], workload.bytes(layout[i]));
    queue.flush();
    if (workload.kind == Kind::gather) {
      padded_ = exchange_sizes();
      nccl_.all_gather(flat_.get(), all_.get(), padded_);
    } else {
      nccl_.all_reduce(flat_.get(), flat_offsets_.back(), workload.dtype(layout[0]));
      for (std::size_t i = 0; i < layout.size(); ++i)
        queue.move(flat_.get() + flat_offsets_[i], memory.get() + offsets[i], workload.bytes(layout[i]));
    }
    queue.drain();
  }

 private:
  /// Gives the largest.
  std::size_t exchange_sizes() {
    const std::span sizes(reinterpret_cast<std::size_t*>(host_sizes_.get()), rig.size);
    std::byte* const all = sizes_.get() + sizeof(std::size_t);
    sizes[0] = flat_offsets_.back();
    rig.copy(sizes_.get(), sizes.data(), sizeof(std::size_t));
    nccl_.all_gather(sizes_.get(), all, sizeof(std::size_t));
    rig.copy(sizes.data(), all, sizes.size_bytes());
    rig.finish();
    return aligned(std::ranges::max(sizes), sizeof(std::int64_t));
  }

  const std::vector<Dict>& results() override {
    results_.clear();
    if (workload.kind != Kind::gather) results_.push_back(input);
    for (int rank = 0; workload.kind == Kind::gather && rank < rig.size; ++rank)
      results_.push_back(views(rank, all_.get() + padded_ * rank, offsets_of(workload, rank, 1)));
    return results_;
  }

  const Nccl& nccl_;
  std::vector<std::size_t> flat_offsets_;
  Buffer flat_;
  Buffer all_;
  Buffer sizes_;  // this rank's, and then all
  Buffer host_sizes_;
  std::size_t padded_ = 0;
  std::vector<Dict> results_;
};

/// A message is the offset of its index, the tensors' elements, and the index of their keys, dtypes and shapes.
class PaddedNccl final : public OnDevice {
 public:
  PaddedNccl(Rig& on, const GpuWorkload& work, const Nccl& nccl)
      : OnDevice(on, work, kAllocatorAlignment, work.kind == Kind::ragged),
        nccl_(nccl),
        host_sizes_(pinned_buffer(kWord * rig.size)),
        device_sizes_(device_buffer(kWord * rig.size)) {}

  void call() override {
    results_.clear();
    const std::span<const std::uint64_t> sizes = gather_sizes(serialize());
    const std::size_t padded = aligned(*std::ranges::max_element(sizes), kVectorBytes);
    if (padded > room_) {
      room_ = padded;
      device_all_ = device_buffer(room_ * rig.size);
      host_all_ = pinned_buffer(room_ * rig.size);
    }
    std::byte* mine = device_all_.get() + padded * rig.rank;
    rig.copy(mine, message_.get(), sizes[rig.rank]);
    nccl_.all_gather(mine, device_all_.get(), padded);
    for (int rank = 0; rank < rig.size; ++rank) {
      if (rank != rig.rank) rig.copy(host_all_.get() + padded * rank, device_all_.get() + padded * rank, sizes[rank]);
    }
    rig.finish();
    for (int rank = 0; rank < rig.size; ++rank)
      results_.push_back(decode(rank == rig.rank ? message_.get() : host_all_.get() + padded * rank, sizes[rank]));
    if (workload.has_losses()) add_up();
  }

 private:
  static constexpr std::size_t kWord = sizeof(std::uint64_t);

  /// The copies are only queued.
  std::size_t serialize() {
    index_.clear();
    std::size_t end = kWord;
    for (std::size_t i = 0; i < layout.size(); ++i) {
      const Field& field = layout[i];
      if (!holds(i)) continue;
      index_.put(field.image.value_or(-1));
      index_.put_text(field.name);
      index_.put(static_cast<std::uint8_t>(workload.dtype(field)));
      index_.put(static_cast<std::uint8_t>(field.shape.size()));
      for (const std::int64_t length : field.shape) index_.put(length);
      end += aligned(workload.bytes(field), kWord);
    }
    const std::size_t size = end + index_.size();
    if (size > message_room_) {
      message_ = pinned_buffer(size);
      message_room_ = size;
    }
    *reinterpret_cast<std::uint64_t*>(message_.get()) = end;
    std::memcpy(message_.get() + end, index_.data(), index_.size());
    std::byte* next = message_.get() + kWord;
    for (std::size_t i = 0; i < layout.size(); ++i) {
      if (!holds(i)) continue;
      rig.copy(next, memory.get() + offsets[i], workload.bytes(layout[i]));
      next += aligned(workload.bytes(layout[i]), kWord);
    }
    return size;
  }

  std::span<const std::uint64_t> gather_sizes(std::size_t mine) {
    const std::span sizes(reinterpret_cast<std::uint64_t*>(host_sizes_.get()), rig.size);
    std::byte* slot = device_sizes_.get() + kWord * rig.rank;
    sizes[rig.rank] = mine;
    rig.copy(slot, &sizes[rig.rank], kWord);
    nccl_.all_gather(slot, device_sizes_.get(), kWord);
    rig.copy(sizes.data(), device_sizes_.get(), sizes.size_bytes());
    rig.finish();
    return sizes;
  }

  /// The tensors are views of the message.
  Dict decode(std::byte* message, std::size_t size) {
    const std::size_t end = *reinterpret_cast<const std::uint64_t*>(message);
    if (end > size) throw std::runtime_error("NCCL delivered a damaged message");
    Dict dict;
    std::byte* next = message + kWord;
    for (detail::ByteReader reader({message + end, size - end}); reader.left() != 0;) {
      const auto image = reader.get<std::int64_t>();
      const Key name = reader.get_text();
      const auto dtype = static_cast<DType>(reader.get<std::uint8_t>());
      shape_.resize(reader.get<std::uint8_t>());
      for (std::int64_t& length : shape_) length = reader.get<std::int64_t>();
      Tensor tensor = Tensor::view(next, dtype, shape_);
      next += aligned(tensor.byte_size(), kWord);
      (image >= 0 ? dict[image][name] : dict[name]) = std::move(tensor);
    }
    return dict;
  }

  void add_up() {
    Dict& sums = results_[0];
    for (int rank = 1; rank < rig.size; ++rank) {
      for (const auto& [key, value] : results_[rank]) {
        Value& sum = sums[key];
        if (sum.is_null()) {
          sum = value;
        } else {
          sum.as<Tensor>().data<double>()[0] += value.as<Tensor>().data<double>()[0];
        }
      }
    }
    results_.resize(1);
  }

  const std::vector<Dict>& results() override { return results_; }

  const Nccl& nccl_;
  Buffer host_sizes_, device_sizes_, message_, host_all_, device_all_;
  std::size_t message_room_ = 0;
  std::size_t room_ = 0;  // for each rank, in host_all_ and device_all_
  detail::ByteWriter index_;
  std::vector<std::int64_t> shape_;
  std::vector<Dict> results_;
};

}  // namespace

std::size_t GpuWorkload::size() const {
  std::size_t total = 0;
  for (const Layout& layout : std::span(layouts).first(kind == Kind::gather ? layouts.size() : 1)) {
    for (const Field& field : layout) total += bytes(field);
  }
  return total;
}

std::vector<GpuWorkload> gpu_workloads(int ranks) {
  Layout losses;
  for (int i = 0; i < kLossCount; ++i) losses.push_back({{}, loss_key(i), {}});
  std::vector<GpuWorkload> all{{"losses", Kind::losses, std::vector(ranks, losses)},
                               {"ragged", Kind::ragged, std::vector(ranks, losses)},
                               {"eval", Kind::gather, layouts_of_all(ranks, eval_layout)},
                               {"detections", Kind::gather, layouts_of_all(ranks, detections_layout)},
                               {"features", Kind::gather, layouts_of_all(ranks, features_layout)}};
  for (const auto& [name, bytes] :
       {std::pair{"64KiB", 64 * kKiB}, {"1MiB", kMiB}, {"8MiB", 8 * kMiB}, {"64MiB", 64 * kMiB}}) {
    for (const std::size_t keys : {1, 160})
      all.push_back(
          {fmt::format("grads/{}/{}", name, keys), Kind::grads, std::vector(ranks, grads_layout(bytes, keys))});
  }
  return all;
}

ContenderPtr with_dictcomm(Rig& rig, const GpuWorkload& workload, Communicator& comm) {
  return std::make_unique<WithDictcomm>(rig, workload, comm);
}
ContenderPtr with_bare_nccl(Rig& rig, const GpuWorkload& workload, const Nccl& nccl) {
  return std::make_unique<BareNccl>(rig, workload, nccl);
}
ContenderPtr with_packed_nccl(Rig& rig, const GpuWorkload& workload, const Nccl& nccl) {
  return std::make_unique<PackedNccl>(rig, workload, nccl);
}
ContenderPtr with_padded_nccl(Rig& rig, const GpuWorkload& workload, const Nccl& nccl) {
  return std::make_unique<PaddedNccl>(rig, workload, nccl);
}

}  // namespace dictcomm::bench
