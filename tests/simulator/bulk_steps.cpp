// Calls with one large tensor, for which the bytes between hosts have a bound.
#include <array>

#include "tests/simulator/steps.hpp"

namespace dictcomm::sim {
namespace {

constexpr int kElements = 16 << 10;
constexpr std::uint64_t kBytes = kElements * sizeof(float);

/// Whole numbers, so that any sum of them is exact.
Dict ramp(int scale) {
  std::vector<float> elements(kElements);
  for (int i = 0; i < kElements; ++i) elements[i] = static_cast<float>(i % 251 * scale);
  return {{"x", Tensor::from(std::move(elements))}};
}

}  // namespace

Step StepMaker::bulk_all_reduce(int hosts) const {
  const auto run = [](Communicator& comm) {
    Dict dict = ramp(1 + comm.rank() % 2);
    comm.all_reduce_in_place(dict);
    return Value(dict == ramp(comm.size() + comm.size() / 2));
  };
  return {.name = "all_reduce_in_place, 64 KiB",
          .run = run,
          .results = std::vector<Value>(size_, true),
          .payload_across = 2 * kBytes * (hosts - 1)};
}

Step StepMaker::bulk_broadcast(int hosts) {
  const int root = random_.below(size_);
  const auto run = [root](Communicator& comm) {
    return Value(comm.broadcast(comm.rank() == root ? ramp(3) : Dict(), root) == ramp(3));
  };
  return {.name = "broadcast, 64 KiB",
          .run = run,
          .results = std::vector<Value>(size_, true),
          .payload_across = kBytes * (hosts - 1)};
}

Step StepMaker::bulk_all_gather(int hosts) {
  const std::array givers{random_.below(size_), random_.below(size_)};
  const auto part_of = [givers](int rank) { return rank == givers[0] || rank == givers[1] ? ramp(rank) : Dict(); };
  const auto run = [part_of](Communicator& comm) {
    const std::vector<Dict> all = comm.all_gather(part_of(comm.rank()));
    bool is_right = std::ssize(all) == comm.size();
    for (int rank = 0; is_right && rank < comm.size(); ++rank) is_right = all[rank] == part_of(rank);
    return Value(is_right);
  };
  return {.name = "all_gather, 64 KiB of two ranks",
          .run = run,
          .results = std::vector<Value>(size_, true),
          .payload_across = kBytes * (hosts - 1) * (givers[0] != givers[1] ? 2 : 1)};
}

}  // namespace dictcomm::sim
