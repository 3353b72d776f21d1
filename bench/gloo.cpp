#include "bench/contender.hpp"

#ifdef WITH_GLOO
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#include <mpi.h>

#include <filesystem>
#include <stdexcept>
#endif

namespace dictcomm::bench {

#ifdef WITH_GLOO
namespace {

class Gloo final : public Bare {
 public:
  explicit Gloo(World world) : context_(std::make_shared<::gloo::rendezvous::Context>(world.rank, world.size)) {
    char folder[] = "/tmp/dictcomm-gloo-XXXXXX";
    if (world.rank == 0 && mkdtemp(folder) == nullptr) throw std::runtime_error("cannot make a folder in /tmp");
    MPI_Bcast(folder, sizeof folder, MPI_CHAR, 0, MPI_COMM_WORLD);
    ::gloo::rendezvous::FileStore store(folder);
    auto device = ::gloo::transport::tcp::CreateDevice("127.0.0.1");
    context_->connectFullMesh(store, device);
    MPI_Barrier(MPI_COMM_WORLD);
    if (world.rank == 0) std::filesystem::remove_all(folder);
  }

  void sum(std::span<const double> input, std::span<double> output) override {
    ::gloo::AllreduceOptions options(context_);
    options.setInput(const_cast<double*>(input.data()), input.size());
    sum_into(output, options);
  }
  void sum_in_place(std::span<float> values) override {
    ::gloo::AllreduceOptions options(context_);
    sum_into(values, options);
  }
  void gather(std::span<const std::byte> input, std::span<std::byte> output) override {
    ::gloo::AllgatherOptions options(context_);
    options.setInput(const_cast<std::byte*>(input.data()), input.size());
    options.setOutput(output.data(), output.size());
    ::gloo::allgather(options);
  }

 private:
  template <class T>
  static void sum_into(std::span<T> output, ::gloo::AllreduceOptions& options) {
    options.setOutput(output.data(), output.size());
    options.setReduceFunction(static_cast<void (*)(void*, const void*, const void*, std::size_t)>(::gloo::sum<T>));
    ::gloo::allreduce(options);
  }

  std::shared_ptr<::gloo::rendezvous::Context> context_;
};

}  // namespace

std::unique_ptr<Bare> bare_gloo(World world) { return std::make_unique<Gloo>(world); }
#else
std::unique_ptr<Bare> bare_gloo(World /*world*/) { return nullptr; }
#endif

}  // namespace dictcomm::bench
