#pragma once
#include <cstddef>
#include <functional>
#include <memory>

#include "bench/workloads.hpp"

namespace dictcomm {
class Communicator;
}

namespace dictcomm::bench {

/// One way of doing a workload. Only `call` is timed, and it includes freeing the result of the call before.
class Contender {
 public:
  virtual ~Contender() = default;
  virtual void prepare(int step) = 0;
  virtual void call() = 0;
  virtual std::size_t count_wrong(int step) = 0;
};
using ContenderPtr = std::unique_ptr<Contender>;

struct World {
  int rank;
  int size;
};
using LayoutOfRank = std::function<Layout(int rank)>;

ContenderPtr dictcomm_losses(Communicator& comm, const Losses& losses);
ContenderPtr dictcomm_gather(Communicator& comm, const LayoutOfRank& layout);
/// scatter from rank 0, or all_to_all. Each part is one such field.
ContenderPtr dictcomm_parts(Communicator& comm, const Field& field, bool is_scatter);
ContenderPtr dictcomm_grads(Communicator& comm, const Layout& layout);

/// A library's collectives on flat, preallocated buffers. No keys travel, and all sizes are known beforehand.
class Bare {
 public:
  virtual ~Bare() = default;
  virtual void sum(std::span<const double> input, std::span<double> output) = 0;
  virtual void sum_in_place(std::span<float> values) = 0;
  virtual void gather(std::span<const std::byte> input, std::span<std::byte> output) = 0;
};
std::unique_ptr<Bare> bare_mpi();
/// Over loopback. Null if the benchmark was built without Gloo.
std::unique_ptr<Bare> bare_gloo(World world);

ContenderPtr bare_losses(Bare& library, World world, int count);
ContenderPtr bare_gather(Bare& library, World world, const LayoutOfRank& layout);
ContenderPtr bare_grads(Bare& library, World world, std::size_t bytes);

/// MPI_Scatterv or MPI_Alltoallv, on preallocated buffers.
ContenderPtr mpi_parts(World world, const Field& field, bool is_scatter);

/// The least that a call could cost on one host: up to 4 KiB a rank, swapping the bytes through shared memory, and
/// beyond that one memcpy of the result.
ContenderPtr floor_of(World world, std::size_t input_bytes, std::size_t result_bytes);

/// MPI + Cereal: standard containers, serialized and all-gathered.
ContenderPtr cereal_losses(World world, const Losses& losses);
ContenderPtr cereal_gather(World world, const LayoutOfRank& layout);
ContenderPtr cereal_grads(World world, const Layout& layout);

inline std::vector<Layout> layouts_of_all(int ranks, const LayoutOfRank& layout) {
  std::vector<Layout> layouts(ranks);
  for (int rank = 0; rank < ranks; ++rank) layouts[rank] = layout(rank);
  return layouts;
}

}  // namespace dictcomm::bench
