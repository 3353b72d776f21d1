#pragma once
#include <cstddef>
#include <memory>

namespace dictcomm::detail {

inline constexpr std::size_t kAlignment = 64;
inline constexpr std::size_t kHostPoolBytes = std::size_t{1} << 30;  ///< until it is set

using Buffer = std::shared_ptr<std::byte>;

/// Host memory, aligned to kAlignment and not cleared. Touching fresh pages costs several times a copy, so large
/// buffers return to a capped pool when their last owner lets go. Any thread may call this. Throws std::bad_alloc.
Buffer allocate_buffer(std::size_t size);

void set_host_pool_bytes(std::size_t bytes);
/// Frees all idle buffers but the most recent, up to `kept` bytes.
void clear_host_pool(std::size_t kept = 0);

}  // namespace dictcomm::detail
