#pragma once
// The workloads on device tensors, and the four ways of doing them. A call returns with its result complete.
#include <string>
#include <vector>

#include "bench/gpu/nccl.hpp"
#include "bench/gpu/rig.hpp"

namespace dictcomm::bench {

struct GpuWorkload {
  enum class Kind { losses, ragged, gather, grads };

  std::string name;
  Kind kind;
  std::vector<Layout> layouts;  ///< of each rank

  bool has_losses() const { return kind == Kind::losses || kind == Kind::ragged; }
  DType dtype(const Field& field) const { return has_losses() ? DType::f64 : field.integer ? DType::i64 : DType::f32; }
  std::size_t bytes(const Field& field) const { return field.elements() * item_size(dtype(field)); }
  /// As nccl-tests counts it: one rank's bytes for a reduction, and all ranks' for a gather.
  std::size_t size() const;
};
std::vector<GpuWorkload> gpu_workloads(int ranks);

ContenderPtr with_dictcomm(Rig& rig, const GpuWorkload& workload, Communicator& comm);
/// One call on flat, preallocated buffers. No keys travel, and all sizes are known beforehand.
ContenderPtr with_bare_nccl(Rig& rig, const GpuWorkload& workload, const Nccl& nccl);
/// One kernel packs the tensors into a flat buffer, as torch.cat would. A reduction is unpacked by another. A gather
/// first exchanges the sizes, pads to the largest, and leaves views.
ContenderPtr with_packed_nccl(Rig& rig, const GpuWorkload& workload, const Nccl& nccl);
/// Serializes on the host, gathers the sizes, pads, gathers, and decodes. Not for `grads`.
ContenderPtr with_padded_nccl(Rig& rig, const GpuWorkload& workload, const Nccl& nccl);

}  // namespace dictcomm::bench
