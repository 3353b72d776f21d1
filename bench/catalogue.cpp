#include "bench/catalogue.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include <dictcomm/communicator.hpp>

namespace dictcomm::bench {
namespace {

std::string size_name(std::size_t bytes) {
  if (bytes < kKiB) return fmt::format("{}B", bytes);
  return bytes < kMiB ? fmt::format("{}KiB", bytes / kKiB) : fmt::format("{}MiB", bytes / kMiB);
}

int calls_for(std::size_t bytes) { return static_cast<int>(std::clamp<std::size_t>(64 * kMiB / bytes, 3, 1000)); }

}  // namespace

Catalogue::Catalogue(Communicator& comm, bool with_gloo)
    : comm_(comm), world_{comm.rank(), comm.size()}, is_one_host_(largest(comm.rank() - comm.local_rank()) == 0) {
  if (!with_gloo) return;
  if (!is_one_host_) throw std::invalid_argument("--gloo needs all ranks on one host");
  gloo_ = bare_gloo(world_);
  if (!gloo_) throw std::invalid_argument("--gloo needs a build that has found Gloo (Debian: libgloo-dev)");
}

std::vector<Workload> Catalogue::workloads() const {
  using Mode = Losses::Mode;
  std::vector<Workload> all{
      {"losses", 10000, {.times_mpi = 0.9, .faster_than_cereal = 8}, losses(Losses(Mode::kept))},
      {"ragged", 10000, {.times_mpi = 1.5, .one_round = true}, losses(Losses(Mode::ragged))},
      {"losses/rebuilt", 10000, {.faster_than_cereal = 10}, losses(Losses(Mode::rebuilt))},
      {"losses/first", 2000, {.faster_than_cereal = 1}, losses(Losses(Mode::new_keys))},
      {"losses/in_turn", 10000, {.times_mpi = 1.5, .one_round = true}, losses(Losses(Mode::in_turn), false)},
      {"losses/nested", 10000, {.times_mpi = 1.5}, losses(Losses(Mode::nested), false)},
      {"losses/weighted", 10000, {.times_mpi = 1.5}, losses(Losses(Mode::weighted), false)},
      {"losses/tagged", 10000, {.times_mpi = 3}, losses(Losses(Mode::tagged), false)},
      {"eval", 10000, {.faster_than_cereal = 5}, gather(eval_layout)},
      {"detections", 20, {.faster_than_cereal = 5}, gather(detections_layout)},
      {"features", 5, {.times_mpi = 1}, gather(features_layout)},
      {"scatter", 30, {.times_mpi = 1}, parts(8 * kMiB, true)},
      {"all_to_all", 30, {.times_mpi = 1}, parts(8 * kMiB, false)},
  };
  for (const std::size_t bytes : {64 * kKiB, kMiB, 64 * kMiB}) {
    const int calls = std::max(calls_for(bytes), bytes == kMiB ? 100 : 5);
    const std::string name = "grads/" + size_name(bytes);
    const Marks marks{.times_mpi = bytes == 64 * kMiB ? 0.67 : 0.85};
    all.push_back({name + "/1", calls, marks, grads(grads_layout(bytes, 1))});
    all.push_back({name + "/160", calls, marks, grads(grads_layout(bytes, 160))});
    all.push_back({name + "/bf16", calls, {.times_f32 = 1.5}, bf16_grads(bytes)});
  }
  all.push_back({"grads/1MiB/nested", 100, {.times_mpi = 1.5}, grads(modules_layout(kMiB, 4096), false)});
  return all;
}

std::vector<Workload> Catalogue::sweep() const {
  std::vector<Workload> all;
  for (std::size_t bytes = 8; bytes <= 1024 * kMiB; bytes *= bytes < 512 ? 8 : bytes < kMiB ? 2 : 4) {
    const auto one_tensor = [bytes](int /*rank*/) { return grads_layout(bytes, 1); };
    all.push_back({"reduce/" + size_name(bytes), calls_for(bytes), {}, grads(grads_layout(bytes, 1), false)});
    all.push_back({"gather/" + size_name(bytes), calls_for(bytes), {}, gather(one_tensor, false)});
  }
  for (int count = 1; count <= 16384; count *= 4) {
    const int calls = calls_for(count * kKiB);
    all.push_back({fmt::format("keys/{}", count), calls, {}, losses(Losses(Losses::Mode::kept, count))});
    all.push_back({fmt::format("tensors/{}", count), 20, {}, grads(grads_layout(kMiB, count), false)});
  }
  for (const std::size_t length : {4, 16, 39, 40, 100, 1000}) {
    all.push_back(
        {fmt::format("key_length/{}", length), 1000, {}, losses(Losses(Losses::Mode::kept, kLossCount, length))});
  }
  return all;
}

ContenderPtr Catalogue::floor_on_one_host(std::size_t input_bytes, std::size_t result_bytes) const {
  constexpr std::size_t kLargest = 512 * kMiB;  // beyond, all the peers together need too much memory
  return is_one_host_ && result_bytes <= kLargest ? floor_of(world_, input_bytes, result_bytes) : nullptr;
}

Catalogue::Make Catalogue::losses(const Losses& losses, bool with_cereal) const {
  return [=, this] {
    const std::size_t bytes = losses.count() * sizeof(double);
    return Contenders{dictcomm_losses(comm_, losses),
                      bare_losses(*mpi_, world_, losses.count()),
                      with_cereal ? cereal_losses(world_, losses) : nullptr,
                      gloo_ ? bare_losses(*gloo_, world_, losses.count()) : nullptr,
                      nullptr,
                      floor_on_one_host(bytes, bytes)};
  };
}

Catalogue::Make Catalogue::gather(const LayoutOfRank& layout, bool with_cereal) const {
  return [=, this] {
    std::size_t most = 0, total = 0;
    for (const Layout& fields : layouts_of_all(world_.size, layout)) {
      most = std::max(most, total_bytes(fields));
      total += total_bytes(fields);
    }
    return Contenders{dictcomm_gather(comm_, layout),
                      bare_gather(*mpi_, world_, layout),
                      with_cereal ? cereal_gather(world_, layout) : nullptr,
                      gloo_ ? bare_gather(*gloo_, world_, layout) : nullptr,
                      nullptr,
                      floor_on_one_host(most, total)};
  };
}

Catalogue::Make Catalogue::parts(std::size_t bytes, bool is_scatter) const {
  return [=, this] {
    const Field field = grads_layout(bytes, 1).front();
    return Contenders{dictcomm_parts(comm_, field, is_scatter), mpi_parts(world_, field, is_scatter)};
  };
}

Catalogue::Make Catalogue::grads(const Layout& layout, bool with_cereal) const {
  return [=, this] {
    const std::size_t bytes = total_bytes(layout);
    return Contenders{dictcomm_grads(comm_, layout),
                      bare_grads(*mpi_, world_, bytes),
                      with_cereal ? cereal_grads(world_, layout) : nullptr,
                      gloo_ ? bare_grads(*gloo_, world_, bytes) : nullptr,
                      nullptr,
                      floor_on_one_host(bytes, bytes)};
  };
}

Catalogue::Make Catalogue::bf16_grads(std::size_t bytes) const {
  return [=, this] {
    Contenders contenders{dictcomm_grads(comm_, grads_layout(bytes, 1, true))};
    contenders[ours_in_f32] = dictcomm_grads(comm_, grads_layout(bytes, 1));
    contenders[floor] = floor_on_one_host(bytes, bytes);
    return contenders;
  };
}

}  // namespace dictcomm::bench
