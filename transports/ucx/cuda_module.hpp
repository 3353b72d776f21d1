// Keeps UCX's CUDA module away from programs and contexts that have not asked for it. Loading it starts the driver,
// after which CUDA_VISIBLE_DEVICES is fixed and a forked child cannot use CUDA. Each UCP context that is then made,
// even one for host memory, overwrites the flags of the thread's CUDA context.
#pragma once
#include <functional>
#include <string>
#include <vector>

namespace dictcomm::detail {

/// Runs `load`, in which UCX loads its transports' modules. That happens once in a process, so the one for CUDA is
/// left out only if nothing suggests that another user of this UCX will want it.
void load_modules_for_host(const std::function<void()>& load);
/// Loads the module after all, if it was left out.
void load_cuda_module();
/// Why a UCX that has the module may still take device memory for the host's, and what to do about it.
std::string why_cuda_memory_is_unknown();

/// While this lives, the thread has no current CUDA context.
class CudaContextsHidden {
 public:
  CudaContextsHidden();
  CudaContextsHidden(const CudaContextsHidden&) = delete;
  CudaContextsHidden& operator=(const CudaContextsHidden&) = delete;
  ~CudaContextsHidden();

 private:
  std::vector<void*> contexts_;
};

}  // namespace dictcomm::detail
