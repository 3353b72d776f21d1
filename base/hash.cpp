#include "base/hash.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace dictcomm::detail {

std::uint64_t hash_with_avx2(const void* data, std::size_t size);

std::uint64_t hash_bytes(ByteView bytes) {
#ifdef __x86_64__
  constexpr std::size_t kLongestScalar = 240;  // XXH3 uses no vectors up to here
  if (bytes.size() > kLongestScalar && __builtin_cpu_supports("avx2"))
    return hash_with_avx2(bytes.data(), bytes.size());
#endif
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace dictcomm::detail
