// XXH3 once more, compiled for AVX2. It includes nothing else, so that no other inline function is compiled that way.
#include <cstddef>
#include <cstdint>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace dictcomm::detail {

std::uint64_t hash_with_avx2(const void* data, std::size_t size) { return XXH3_64bits(data, size); }

}  // namespace dictcomm::detail
