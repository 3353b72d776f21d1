#include <mpi.h>

#include <algorithm>

#include "bench/contender.hpp"

namespace dictcomm::bench {
namespace {

class Mpi final : public Bare {
  void sum(std::span<const double> input, std::span<double> output) override {
    MPI_Allreduce(input.data(), output.data(), static_cast<int>(input.size()), MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  }
  void sum_in_place(std::span<float> values) override {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  void gather(std::span<const std::byte> input, std::span<std::byte> output) override {
    const int count = static_cast<int>(input.size());
    MPI_Allgather(input.data(), count, MPI_BYTE, output.data(), count, MPI_BYTE, MPI_COMM_WORLD);
  }
};

class ReduceLosses final : public Contender {
 public:
  ReduceLosses(Bare& library, World world, int count)
      : library_(library), world_(world), input_(count), result_(count) {}

  void prepare(int step) override {
    for (int i = 0; i < std::ssize(input_); ++i) input_[i] = loss_value(i, world_.rank, step);
  }

  void call() override { library_.sum(input_, result_); }

  std::size_t count_wrong(int step) override {
    std::size_t wrong = 0;
    for (int i = 0; i < std::ssize(result_); ++i)
      wrong += result_[i] != expected_loss(i, false, world_.size, step).value;
    return wrong;
  }

 private:
  Bare& library_;
  World world_;
  std::vector<double> input_, result_;
};

// Each rank's fields lie end to end, padded to the size of the largest rank's.
class Gather final : public Contender {
 public:
  Gather(Bare& library, World world, const LayoutOfRank& layout)
      : library_(library), world_(world), layouts_(layouts_of_all(world.size, layout)) {
    std::size_t largest = 0;
    for (const Layout& fields : layouts_) largest = std::max(largest, place(fields, [](const Field&, std::size_t) {}));
    input_.resize(largest);
    result_.resize(largest * world.size);
  }

  void prepare(int step) override {
    place(layouts_[world_.rank], [&](const Field& field, std::size_t offset) {
      fill(field, world_.rank, step, {&input_[offset], field.bytes()});
    });
  }

  void call() override { library_.gather(input_, result_); }

  std::size_t count_wrong(int step) override {
    std::size_t wrong = 0;
    for (int rank = 0; rank < world_.size; ++rank) {
      place(layouts_[rank], [&](const Field& field, std::size_t offset) {
        wrong += bench::count_wrong(field, rank, step, {&result_[rank * input_.size() + offset], field.bytes()});
      });
    }
    return wrong;
  }

 private:
  // Visits each field with its offset, which is a multiple of 8, and returns the bytes used.
  template <class Visit>
  static std::size_t place(const Layout& layout, const Visit& visit) {
    std::size_t offset = 0;
    for (const Field& field : layout) {
      visit(field, offset);
      offset += (field.bytes() + 7) / 8 * 8;
    }
    return offset;
  }

  Bare& library_;
  World world_;
  std::vector<Layout> layouts_;
  std::vector<std::byte> input_, result_;
};

class Parts final : public Contender {
 public:
  Parts(World world, Field field, bool is_scatter)
      : world_(world),
        field_(std::move(field)),
        is_scatter_(is_scatter),
        counts_(world.size, static_cast<int>(field_.bytes())),
        input_(is_scatter && world.rank != 0 ? 0 : world.size * field_.bytes()),
        result_((is_scatter ? 1 : world.size) * field_.bytes()) {
    for (int rank = 0; rank < world.size; ++rank) offsets_.push_back(rank * counts_[0]);
  }

  void prepare(int step) override {
    for (int to = 0; to < world_.size && !input_.empty(); ++to)
      fill(field_, world_.rank * world_.size + to, step, {&input_[offsets_[to]], field_.bytes()});
  }

  void call() override {
    if (is_scatter_) {
      MPI_Scatterv(input_.data(), counts_.data(), offsets_.data(), MPI_BYTE, result_.data(), counts_[0], MPI_BYTE, 0,
                   MPI_COMM_WORLD);
    } else {
      MPI_Alltoallv(input_.data(), counts_.data(), offsets_.data(), MPI_BYTE, result_.data(), counts_.data(),
                    offsets_.data(), MPI_BYTE, MPI_COMM_WORLD);
    }
  }

  std::size_t count_wrong(int step) override {
    std::size_t wrong = 0;
    for (int from = 0; from < (is_scatter_ ? 1 : world_.size); ++from)
      wrong += bench::count_wrong(field_, from * world_.size + world_.rank, step,
                                  {&result_[offsets_[from]], field_.bytes()});
    return wrong;
  }

 private:
  World world_;
  Field field_;
  bool is_scatter_;
  std::vector<int> counts_, offsets_;
  std::vector<std::byte> input_, result_;
};

class Grads final : public Contender {
 public:
  Grads(Bare& library, World world, std::size_t bytes)
      : library_(library), world_(world), field_(grads_layout(bytes, 1).front()), grads_(bytes) {}

  void prepare(int step) override { fill(field_, world_.rank, step, grads_); }

  void call() override { library_.sum_in_place({reinterpret_cast<float*>(grads_.data()), field_.elements()}); }

  std::size_t count_wrong(int step) override { return count_wrong_sums(field_, world_.size, step, grads_); }

 private:
  Bare& library_;
  World world_;
  Field field_;
  std::vector<std::byte> grads_;
};

}  // namespace

std::unique_ptr<Bare> bare_mpi() { return std::make_unique<Mpi>(); }

ContenderPtr bare_losses(Bare& library, World world, int count) {
  return std::make_unique<ReduceLosses>(library, world, count);
}
ContenderPtr bare_gather(Bare& library, World world, const LayoutOfRank& layout) {
  return std::make_unique<Gather>(library, world, layout);
}
ContenderPtr mpi_parts(World world, const Field& field, bool is_scatter) {
  return std::make_unique<Parts>(world, field, is_scatter);
}
ContenderPtr bare_grads(Bare& library, World world, std::size_t bytes) {
  return std::make_unique<Grads>(library, world, bytes);
}

}  // namespace dictcomm::bench
