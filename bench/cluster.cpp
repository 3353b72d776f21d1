// Times four calls between two hosts beside MPI's, and counts what crosses rank 0's interface. two_hosts.sh starts it.
// It prints one line of JSON. docs/benchmarks.md has the method.
#include <fmt/format.h>
#include <mpi.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>
#include <thread>

#include <dictcomm/dictcomm.hpp>
#include <dictcomm/mpi.hpp>

#include "bench/workloads.hpp"

namespace dictcomm::bench {
namespace {

constexpr int kRepetitions = 7;
constexpr int kElements = 16 * kMiB / sizeof(float);

/// One way of doing one call.
struct Way {
  std::function<void(int step)> fill;
  std::function<void()> call;
  std::function<bool(int step)> is_right;
};

struct Row {
  std::string name;
  int calls;  ///< that follow each other in one sample
  Way ours;
  Way mpi;
};

float element(int rank, int step, std::size_t i) { return static_cast<float>((i + step) % 1021 + rank); }

void fill(std::span<float> values, int rank, int step) {
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = element(rank, step, i);
}

/// Whether they are the sum of those of the ranks from `first` up to `last`.
bool is_sum(std::span<const float> values, int first, int last, int step) {
  const auto ranks = static_cast<float>(last - first);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] != ranks * element(first, step, i) + ranks * (ranks - 1) / 2) return false;
  }
  return true;
}

class Cluster {
 public:
  explicit Cluster(Communicator& comm) : comm_(comm), rank_(comm.rank()), size_(comm.size()) {}

  nlohmann::ordered_json run() {
    nlohmann::ordered_json rows;
    for (const Row& row : {reduce(), gather(), broadcast(), losses()}) {
      for (int step = -1; step < kRepetitions; ++step) {
        for (const bool is_ours : {step % 2 == 0, step % 2 != 0}) {
          const nlohmann::ordered_json sample = measure(is_ours ? row.ours : row.mpi, row.calls, step + 1);
          if (step >= 0) rows[row.name][is_ours ? "dictcomm" : "mpi"].push_back(sample);
        }
      }
    }
    return rows;
  }

 private:
  static double counter(const char* name) {
    double count = 0;
    if (!(std::ifstream(fmt::format("/sys/class/net/eth0/statistics/{}", name)) >> count))
      throw std::runtime_error("there is no eth0; start this with two_hosts.sh");
    return count;
  }

  /// Returns once all ranks are here, and no packet of that is under way. Their one kernel gives them one clock.
  static void settle() {
    using Clock = std::chrono::steady_clock;
    std::int64_t until = (Clock::now() + std::chrono::milliseconds(100)).time_since_epoch().count();
    MPI_Allreduce(MPI_IN_PLACE, &until, 1, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);
    std::this_thread::sleep_until(Clock::time_point(Clock::duration(until)));
  }

  static nlohmann::ordered_json measure(const Way& way, int calls, int step) {
    constexpr std::array kCounters{"tx_bytes", "rx_bytes", "tx_packets", "rx_packets"};
    way.fill(step);
    settle();
    std::array<double, kCounters.size()> before{};
    std::ranges::transform(kCounters, before.begin(), counter);
    settle();
    const double start = MPI_Wtime();
    for (int call = 0; call < calls; ++call) way.call();
    double seconds = MPI_Wtime() - start;
    std::this_thread::sleep_for(
        std::chrono::milliseconds(20));  // so that no check takes a core from a rank that is still timed
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    nlohmann::ordered_json sample{{"seconds", seconds / calls}};
    for (std::size_t i = 0; i < before.size(); ++i) sample[kCounters[i]] = (counter(kCounters[i]) - before[i]) / calls;
    if (!way.is_right(step)) throw std::runtime_error("a result is wrong");
    return sample;
  }

  Dict view(std::size_t count) { return {{"x", Tensor::view(input_.data(), DType::f32, {count})}}; }
  static std::span<const float> floats(const Dict& dict) { return dict.at("x").as<Tensor>().data<const float>(); }

  Row reduce() {
    const auto fill_all = [this](int step) { fill(input_, rank_, step); };
    const auto is_right = [this](int step) { return is_sum(input_, 0, size_, step); };
    const auto mpi = [this] {
      MPI_Allreduce(MPI_IN_PLACE, input_.data(), kElements, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    };
    return {"all_reduce",
            1,
            {fill_all, [this] { comm_.all_reduce_in_place(whole_); }, is_right},
            {fill_all, mpi, is_right}};
  }

  Row gather() {
    const int count = kElements / size_;
    const auto fill_own = [this, count](int step) {
      gathered_.clear();
      fill(std::span(input_).first(count), rank_, step);
    };
    const auto are_right = [this](const auto& part_of) {
      return [this, part_of](int step) {
        for (int rank = 0; rank < size_; ++rank) {
          if (!is_sum(part_of(rank), rank, rank + 1, step)) return false;
        }
        return true;
      };
    };
    const auto mpi = [this, count] {
      MPI_Allgather(input_.data(), count, MPI_FLOAT, output_.data(), count, MPI_FLOAT, MPI_COMM_WORLD);
    };
    return {"all_gather",
            1,
            {fill_own, [this, count] { gathered_ = comm_.all_gather(view(count)); },
             are_right([this](int rank) { return floats(gathered_.at(rank)); })},
            {fill_own, mpi, are_right([this, count](int rank) {
               return std::span(output_).subspan(std::size_t{1} * rank * count, count);
             })}};
  }

  Row broadcast() {
    const auto fill_all = [this](int step) {
      gathered_.assign(1, {});
      fill(input_, rank_, step);
    };
    return {"broadcast",
            1,
            {fill_all, [this] { gathered_[0] = comm_.broadcast(whole_, 0); },
             [this](int step) { return is_sum(floats(gathered_[0]), 0, 1, step); }},
            {fill_all, [this] { MPI_Bcast(input_.data(), kElements, MPI_FLOAT, 0, MPI_COMM_WORLD); },
             [this](int step) { return is_sum(input_, 0, 1, step); }}};
  }

  Row losses() {
    const auto fill_all = [this](int step) {
      for (int i = 0; i < kLossCount; ++i) losses_[loss_key(i)] = numbers_[i] = loss_value(i, rank_, step);
    };
    const auto are_right = [this](const auto& sum_of) {
      return [this, sum_of](int step) {
        for (int i = 0; i < kLossCount; ++i) {
          if (sum_of(i) != expected_loss(i, false, size_, step).value) return false;
        }
        return true;
      };
    };
    const auto mpi = [this] {
      MPI_Allreduce(numbers_.data(), sums_.data(), kLossCount, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    };
    return {"losses",
            2000,
            {fill_all, [this] { reduced_ = comm_.all_reduce(losses_); },
             are_right([this](int i) { return reduced_.values.at(loss_key(i)).as<double>(); })},
            {fill_all, mpi, are_right([this](int i) { return sums_[i]; })}};
  }

  Communicator& comm_;
  int rank_;
  int size_;
  std::vector<float> input_ = std::vector<float>(kElements);
  std::vector<float> output_ = input_;
  Dict whole_ = view(kElements);
  std::vector<Dict> gathered_;
  Dict losses_;
  Reduced reduced_;
  std::array<double, kLossCount> numbers_{};
  std::array<double, kLossCount> sums_{};
};

}  // namespace
}  // namespace dictcomm::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    dictcomm::Communicator comm = dictcomm::connect(MPI_COMM_WORLD);
    const nlohmann::ordered_json rows = dictcomm::bench::Cluster(comm).run();
    if (comm.rank() == 0) fmt::print("{}\n", rows.dump());
  } catch (const std::exception& error) {
    fmt::print(stderr, "dictcomm_cluster_bench: {}\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
