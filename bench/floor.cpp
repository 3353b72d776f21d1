#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/copy.hpp"
#include "bench/contender.hpp"

namespace dictcomm::bench {
namespace {

constexpr std::size_t kLargestSwap = 4 * kKiB;
constexpr unsigned kSpinsBeforeYielding = 256;

std::byte byte_of(int step) { return static_cast<std::byte>(step); }

class Copy final : public Contender {
 public:
  explicit Copy(std::size_t bytes) : from_(bytes), to_(bytes) {}

  void prepare(int step) override { std::ranges::fill(from_, byte_of(step)); }
  void call() override { detail::copy_bytes(to_.data(), from_.data(), from_.size()); }
  std::size_t count_wrong(int /*step*/) override { return std::memcmp(to_.data(), from_.data(), to_.size()) != 0; }

 private:
  std::vector<std::byte> from_, to_;
};

/// Each rank writes its bytes and then a count, and copies out those of the others. The benchmark's own barrier keeps
/// one call from overwriting the last.
class Swap final : public Contender {
 public:
  Swap(World world, std::size_t bytes) : world_(world), input_(bytes), result_(bytes * world.size), posts_(world.size) {
    Post* mine = nullptr;
    MPI_Win_allocate_shared(sizeof(Post) + 2 * kLine, 1, MPI_INFO_NULL, MPI_COMM_WORLD, static_cast<void*>(&mine),
                            &window_);
    for (int rank = 0; rank < world.size; ++rank) {
      MPI_Aint size = 0;
      int unit = 0;
      std::byte* start = nullptr;
      MPI_Win_shared_query(window_, rank, &size, &unit, static_cast<void*>(&start));
      posts_[rank] = reinterpret_cast<Post*>(start + -reinterpret_cast<std::uintptr_t>(start) % kLine);
    }
    posts_[world.rank]->calls = 0;
    MPI_Barrier(MPI_COMM_WORLD);
  }
  Swap(const Swap&) = delete;
  Swap& operator=(const Swap&) = delete;
  ~Swap() override { MPI_Win_free(&window_); }

  void prepare(int step) override { std::ranges::fill(input_, byte_of(step)); }

  void call() override {
    std::memcpy(posts_[world_.rank]->data, input_.data(), input_.size());
    posts_[world_.rank]->calls.store(++calls_, std::memory_order_release);
    for (int rank = 0; rank < world_.size; ++rank) {
      // mpirun ends the job if a rank dies.
      for (unsigned spins = 1; posts_[rank]->calls.load(std::memory_order_acquire) != calls_; ++spins) {
        if (spins % kSpinsBeforeYielding == 0) sched_yield();
      }
      std::memcpy(&result_[rank * input_.size()], posts_[rank]->data, input_.size());
    }
  }

  std::size_t count_wrong(int step) override { return result_.size() - std::ranges::count(result_, byte_of(step)); }

 private:
  static constexpr std::size_t kLine = 64;
  struct Post {
    std::atomic<std::uint64_t> calls;
    std::byte data[kLargestSwap];
  };

  World world_;
  std::vector<std::byte> input_, result_;
  std::vector<Post*> posts_;
  MPI_Win window_{};
  std::uint64_t calls_ = 0;
};

}  // namespace

ContenderPtr floor_of(World world, std::size_t input_bytes, std::size_t result_bytes) {
  if (input_bytes <= kLargestSwap) return std::make_unique<Swap>(world, input_bytes);
  return std::make_unique<Copy>(result_bytes);
}

}  // namespace dictcomm::bench
