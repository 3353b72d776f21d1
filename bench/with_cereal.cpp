// What a careful programmer would write by hand: binary archives, buffers that are kept between calls, no copy through
// a stringstream, and no decoding of the rank's own part.
#include <mpi.h>

#include <cereal/archives/binary.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/vector.hpp>

#include <climits>
#include <istream>
#include <ostream>
#include <stdexcept>
#include <utility>

#include "bench/contender.hpp"

namespace dictcomm::bench {
namespace {

// Writes to the end of one buffer, and reads from any other.
class MemoryBuffer final : public std::streambuf {
 public:
  std::vector<char> written;

  void read_from(char* data, std::size_t size) { setg(data, data, data + size); }

 private:
  std::streamsize xsputn(const char* data, std::streamsize size) override {
    written.insert(written.end(), data, data + size);
    return size;
  }
};

class Exchange {
 public:
  explicit Exchange(World world) : counts_(world.size), offsets_(world.size) {}

  template <class T>
  void all_gather(const T& mine) {
    buffer_.written.clear();
    cereal::BinaryOutputArchive{stream_}(mine);
    const int count = static_cast<int>((buffer_.written.size() + kWord - 1) / kWord);
    buffer_.written.resize(count * kWord);
    MPI_Allgather(&count, 1, MPI_INT, counts_.data(), 1, MPI_INT, MPI_COMM_WORLD);
    std::size_t total = 0;
    for (std::size_t rank = 0; rank < counts_.size(); ++rank) {
      if (total > INT_MAX) throw std::length_error("too much data for the int offsets of MPI_Allgatherv");
      offsets_[rank] = static_cast<int>(total);
      total += counts_[rank];
    }
    if (received_.size() < total * kWord) received_.resize(total * kWord);
    MPI_Allgatherv(buffer_.written.data(), count, MPI_UINT64_T, received_.data(), counts_.data(), offsets_.data(),
                   MPI_UINT64_T, MPI_COMM_WORLD);
  }

  template <class T>
  T decode(int rank) {
    buffer_.read_from(&received_[offsets_[rank] * kWord], counts_[rank] * kWord);
    T value;
    cereal::BinaryInputArchive{stream_}(value);
    return value;
  }

 private:
  static constexpr std::size_t kWord = sizeof(std::uint64_t);  // counted in words, int offsets reach 16 GiB
  MemoryBuffer buffer_;
  std::iostream stream_{&buffer_};
  std::vector<int> counts_, offsets_;
  std::vector<char> received_;
};

struct Array {
  std::vector<std::int64_t> shape;
  std::vector<float> data;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(shape, data);
  }
};
using Arrays = std::map<std::string, Array>;

// A struct, so neither the inner keys nor the shapes have to travel.
struct Detection {
  std::vector<float> boxes, scores;
  std::vector<std::int64_t> labels;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(boxes, scores, labels);
  }
};
using Detections = std::map<std::int64_t, Detection>;

template <class T>
std::span<std::byte> bytes_of(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

void add(Arrays& arrays, const Field& field) {
  arrays[field.name] = {field.shape, std::vector<float>(field.elements())};
}
std::span<std::byte> data_of(Arrays& arrays, const Field& field) { return bytes_of(arrays.at(field.name).data); }

void add(Detections& detections, const Field& field) {
  const auto objects = static_cast<std::size_t>(field.shape[0]);
  detections[*field.image] = {std::vector<float>(4 * objects), std::vector<float>(objects),
                              std::vector<std::int64_t>(objects)};
}
std::span<std::byte> data_of(Detections& detections, const Field& field) {
  Detection& detection = detections.at(*field.image);
  if (field.integer) return bytes_of(detection.labels);
  return bytes_of(field.name == "boxes" ? detection.boxes : detection.scores);
}

class ReduceLosses final : public Contender {
 public:
  ReduceLosses(World world, Losses losses) : world_(world), losses_(std::move(losses)), exchange_(world) {}

  void prepare(int step) override {
    entries_ = &losses_.entries(world_.rank, step);
    if (losses_.mode() != Losses::Mode::rebuilt) build();
  }

  // The sum starts from the first peer's decoded map, which saves building another.
  void call() override {
    if (losses_.mode() == Losses::Mode::rebuilt) build();
    result_.clear();
    exchange_.all_gather(input_);
    for (int rank = 0; rank < world_.size; ++rank) {
      if (rank == world_.rank) continue;
      if (result_.empty()) {
        result_ = exchange_.decode<Map>(rank);
      } else {
        for (const auto& [key, value] : exchange_.decode<Map>(rank)) result_[key] += value;
      }
    }
    for (const auto& [key, value] : input_) result_[key] += value;
  }

  std::size_t count_wrong(int step) override {
    return losses_.count_wrong(world_.size, step, result_.size(), [this](const std::string& key, const LossSum& sum) {
      return result_.at(key) == sum.value;
    });
  }

 private:
  using Map = std::map<std::string, double>;

  void build() {
    if (losses_.mode() != Losses::Mode::kept) input_.clear();
    for (const auto& [key, value] : *entries_) input_[key] = value;
  }

  World world_;
  Losses losses_;
  const Losses::Entries* entries_ = nullptr;
  Exchange exchange_;
  Map input_, result_;
};

template <class Data>
class Gather final : public Contender {
 public:
  Gather(World world, std::vector<Layout> layouts) : world_(world), layouts_(std::move(layouts)), exchange_(world) {
    for (const Field& field : layouts_[world.rank]) add(input_, field);
  }

  void prepare(int step) override {
    for (const Field& field : layouts_[world_.rank]) fill(field, world_.rank, step, data_of(input_, field));
  }

  void call() override {
    result_.clear();
    exchange_.all_gather(input_);
    for (int rank = 0; rank < world_.size; ++rank) {
      result_.push_back(rank == world_.rank ? input_ : exchange_.decode<Data>(rank));
    }
  }

  std::size_t count_wrong(int step) override {
    std::size_t wrong = 0;
    for (int rank = 0; rank < world_.size; ++rank) {
      Data& data = result_.at(rank);
      wrong += data.size() != top_level_keys(layouts_[rank]);
      for (const Field& field : layouts_[rank]) wrong += bench::count_wrong(field, rank, step, data_of(data, field));
    }
    return wrong;
  }

 private:
  World world_;
  std::vector<Layout> layouts_;
  Exchange exchange_;
  Data input_;
  std::vector<Data> result_;
};

class Grads final : public Contender {
 public:
  Grads(World world, Layout layout) : world_(world), layout_(std::move(layout)), exchange_(world) {
    for (const Field& field : layout_) add(grads_, field);
  }

  void prepare(int step) override {
    for (const Field& field : layout_) fill(field, world_.rank, step, data_of(grads_, field));
  }

  void call() override {
    exchange_.all_gather(grads_);
    for (int rank = 0; rank < world_.size; ++rank) {
      if (rank == world_.rank) continue;
      for (const auto& [key, theirs] : exchange_.decode<Arrays>(rank)) {
        std::vector<float>& sum = grads_.at(key).data;
        for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += theirs.data[i];
      }
    }
  }

  std::size_t count_wrong(int step) override {
    std::size_t wrong = 0;
    for (const Field& field : layout_) wrong += count_wrong_sums(field, world_.size, step, data_of(grads_, field));
    return wrong;
  }

 private:
  World world_;
  Layout layout_;
  Exchange exchange_;
  Arrays grads_;
};

}  // namespace

ContenderPtr cereal_losses(World world, const Losses& losses) { return std::make_unique<ReduceLosses>(world, losses); }

ContenderPtr cereal_gather(World world, const LayoutOfRank& layout) {
  std::vector<Layout> layouts = layouts_of_all(world.size, layout);
  if (layouts[0][0].image) return std::make_unique<Gather<Detections>>(world, std::move(layouts));
  return std::make_unique<Gather<Arrays>>(world, std::move(layouts));
}

ContenderPtr cereal_grads(World world, const Layout& layout) { return std::make_unique<Grads>(world, layout); }

}  // namespace dictcomm::bench
