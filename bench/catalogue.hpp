#pragma once
#include <array>
#include <functional>
#include <string>
#include <vector>

#include "bench/contender.hpp"
#include "bench/report.hpp"

namespace dictcomm::bench {

/// Null for a peer that takes no part.
using Contenders = std::array<ContenderPtr, kPeers>;

struct Workload {
  std::string name;
  int calls;  ///< in one batch
  Marks marks;
  std::function<Contenders()> make;
};

/// What can be timed. It must outlive its workloads, and all ranks use it together.
class Catalogue {
 public:
  Catalogue(Communicator& comm, bool with_gloo);

  bool is_one_host() const { return is_one_host_; }
  std::vector<Workload> workloads() const;
  /// From 8 bytes to 1 GiB, and other key counts and lengths.
  std::vector<Workload> sweep() const;

 private:
  using Make = std::function<Contenders()>;
  Make losses(const Losses& losses, bool with_cereal = true) const;
  Make gather(const LayoutOfRank& layout, bool with_cereal = true) const;
  Make parts(std::size_t bytes, bool is_scatter) const;
  Make grads(const Layout& layout, bool with_cereal = true) const;
  Make bf16_grads(std::size_t bytes) const;
  ContenderPtr floor_on_one_host(std::size_t input_bytes, std::size_t result_bytes) const;

  Communicator& comm_;
  World world_;
  bool is_one_host_;
  std::unique_ptr<Bare> mpi_ = bare_mpi();
  std::unique_ptr<Bare> gloo_;
};

}  // namespace dictcomm::bench
