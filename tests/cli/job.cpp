// A rank for the launch tests: `dictcomm_test_job VALUE MODE [RANK SIZE RENDEZVOUS]`.
// It prints the sum of VALUE * (rank + 1) over all ranks, and how many of them had a key that rank 0 lacks.
#include <fmt/format.h>
#include <mpi.h>

#include <cstdio>
#include <string>
#include <vector>

#include <dictcomm/dictcomm.hpp>

namespace {

namespace dc = dictcomm;

dc::Config config_over_mpi() {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const auto gather = [rank, size](std::span<const std::byte> mine) {
    std::vector<dc::Bytes> parts(size);
    parts[rank].assign(mine.begin(), mine.end());
    for (int root = 0; root < size; ++root) {
      int length = static_cast<int>(mine.size());
      MPI_Bcast(&length, 1, MPI_INT, root, MPI_COMM_WORLD);
      parts[root].resize(length);
      MPI_Bcast(parts[root].data(), length, MPI_BYTE, root, MPI_COMM_WORLD);
    }
    return parts;
  };
  // The rendezvous could not be used, so the job works only if `gather` is.
  return {.rank = rank, .size = size, .rendezvous = "unused", .all_gather_bytes = gather};
}

void reduce_and_print(const dc::Config& config, int value) {
  auto first = dc::Communicator::connect(config);
  auto second = dc::Communicator::connect(config);
  dc::Dict mine{{"sum", value * (first.rank() + 1)}};
  if (first.rank() > 0) mine["others"] = 1;
  const dc::Reduced total = first.all_reduce(mine);
  const dc::Reduced again = second.all_reduce(total.values, {.op = dc::Op::max});
  const int others = total.values.contains("others") ? total.count("others") : 0;
  fmt::print("rank {} of {}: sum {}, others {}\n", first.rank(), first.size(),
             again.values.at("sum").as<std::int64_t>(), others);
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  try {
    const std::string& mode = words.at(2);
    const bool uses_mpi = mode == "bytes" || mode == "after-mpi";
    if (uses_mpi) MPI_Init(nullptr, nullptr);
    dc::Config config;
    if (mode == "bytes") config = config_over_mpi();
    if (mode == "config") {
      config = {.rank = std::stoi(words.at(3)), .size = std::stoi(words.at(4)), .rendezvous = words.at(5)};
    }
    reduce_and_print(config, std::stoi(words.at(1)));
    if (uses_mpi) MPI_Finalize();
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
