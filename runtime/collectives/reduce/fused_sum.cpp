#include "runtime/collectives/reduce/fused_sum.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define DICTCOMM_AVX2 __attribute__((target("avx2,f16c")))
#define DICTCOMM_AVX2_INLINE DICTCOMM_AVX2 __attribute__((always_inline)) inline
#endif

namespace dictcomm::detail {

#ifdef __x86_64__
namespace {

using Words = std::uint32_t __attribute__((vector_size(32)));

/// The elements of one vector of 16-bit floats.
struct Pair {
  __m256 first, second;
};
DICTCOMM_AVX2_INLINE Pair operator+(Pair a, Pair b) { return {a.first + b.first, a.second + b.second}; }
DICTCOMM_AVX2_INLINE Pair operator/(Pair a, float by) { return {a.first / by, a.second / by}; }

// x - x is 0 where x is finite, and NaN elsewhere.
// NOLINTBEGIN(misc-redundant-expression)
DICTCOMM_AVX2_INLINE __m256i faults(__m256 sum) { return _mm256_castps_si256(sum - sum); }
DICTCOMM_AVX2_INLINE __m256i faults(__m256d sum) { return _mm256_castpd_si256(sum - sum); }
// NOLINTEND(misc-redundant-expression)
DICTCOMM_AVX2_INLINE __m256i faults(Pair sum) { return faults(sum.first) | faults(sum.second); }

// Each format widens one vector of elements, and narrows one of finite sums.
struct F64 {
  using Element = double;
  using Divisor = double;
  DICTCOMM_AVX2_INLINE static __m256d widen(__m256i bits) { return _mm256_castsi256_pd(bits); }
  DICTCOMM_AVX2_INLINE static __m256i narrow(__m256d sum) { return _mm256_castpd_si256(sum); }
};

struct F32 {
  using Element = float;
  using Divisor = float;
  DICTCOMM_AVX2_INLINE static __m256 widen(__m256i bits) { return _mm256_castsi256_ps(bits); }
  DICTCOMM_AVX2_INLINE static __m256i narrow(__m256 sum) { return _mm256_castps_si256(sum); }
};

struct F16 {
  using Element = Float16;
  using Divisor = float;
  DICTCOMM_AVX2_INLINE static Pair widen(__m256i bits) {
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(bits)), _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1))};
  }
  DICTCOMM_AVX2_INLINE static __m256i narrow(Pair sum) {
    return _mm256_set_m128i(_mm256_cvtps_ph(sum.second, _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(sum.first, _MM_FROUND_TO_NEAREST_INT));
  }
};

/// Even elements go to one vector and odd ones to the other, which takes no shuffle.
struct BF16 {
  using Element = BFloat16;
  using Divisor = float;
  DICTCOMM_AVX2_INLINE static Pair widen(__m256i bits) {
    const auto words = reinterpret_cast<Words>(bits);
    return {reinterpret_cast<__m256>(words << 16), reinterpret_cast<__m256>(words & 0xffff0000U)};
  }
  DICTCOMM_AVX2_INLINE static Words rounded(__m256 sum) {
    const auto words = reinterpret_cast<Words>(sum);
    return words + 0x7fffU + (words >> 16 & 1U);
  }
  DICTCOMM_AVX2_INLINE static __m256i narrow(Pair sum) {
    return _mm256_blend_epi16(reinterpret_cast<__m256i>(rounded(sum.first) >> 16),
                              reinterpret_cast<__m256i>(rounded(sum.second)), 0xaa);
  }
};

/// The sum of the inputs from Low up to Low + Width, of which the first exists.
template <class Format, std::size_t Low, std::size_t Width>
DICTCOMM_AVX2_INLINE auto tree_sum(const std::byte* const* inputs, std::size_t size, std::size_t at) {
  if constexpr (Width == 1) {
    return Format::widen(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(inputs[Low] + at)));
  } else {
    auto sum = tree_sum<Format, Low, Width / 2>(inputs, size, at);
    if (size > Low + Width / 2) sum = sum + tree_sum<Format, Low + Width / 2, Width / 2>(inputs, size, at);
    return sum;
  }
}

/// False if some sum is not finite.
template <class Format>
DICTCOMM_AVX2_INLINE bool result_at(const std::byte* const* inputs, std::size_t size, std::size_t at,
                                    typename Format::Divisor divisor, __m256i& result) {
  const auto sum = tree_sum<Format, 0, kMaxFusedInputs>(inputs, size, at);
  result = Format::narrow(divisor == 1 ? sum : sum / divisor);
  return _mm256_testz_si256(faults(sum), faults(sum)) != 0;
}

template <class Format>
DICTCOMM_AVX2_INLINE std::size_t sum_bytes(const std::byte* const* inputs, std::size_t size, std::byte* output,
                                           std::size_t bytes, typename Format::Divisor divisor) {
  // The last vector may overlap the one before, so it is read before anything is written.
  const std::size_t last = bytes - sizeof(__m256i);
  __m256i tail;
  __m256i result;
  if (!result_at<Format>(inputs, size, last, divisor, tail)) return 0;
  for (std::size_t at = 0; at < last; at += sizeof(__m256i)) {
    if (!result_at<Format>(inputs, size, at, divisor, result)) return at;
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(output + at), result);
  }
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(output + last), tail);
  return bytes;
}

template <class Format>
DICTCOMM_AVX2 std::size_t fused_sum(std::span<const std::byte* const> inputs, std::byte* output, std::size_t count,
                                    double denominator) {
  constexpr std::size_t kItem = sizeof(typename Format::Element);
  const std::size_t bytes = count * kItem;
  const auto divisor = static_cast<typename Format::Divisor>(denominator);
  if (bytes < sizeof(__m256i)) return 0;
  if (inputs.size() != 2) return sum_bytes<Format>(inputs.data(), inputs.size(), output, bytes, divisor) / kItem;
  const std::byte* const two[kMaxFusedInputs] = {inputs[0], inputs[1]};  // so that both stay in registers
  return (divisor == 1 ? sum_bytes<Format>(two, 2, output, bytes, 1)
                       : sum_bytes<Format>(two, 2, output, bytes, divisor)) /
         kItem;
}

bool has_avx2_and_f16c() {
  unsigned ignored = 0;
  unsigned features = 0;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &ignored, &ignored, &features, &ignored) != 0 &&
         (features & bit_F16C) != 0;
}

}  // namespace

FusedSum fused_sum_for(const Recipe& recipe) {
  static const bool kIsAvailable = has_avx2_and_f16c();
  if (!kIsAvailable || (recipe.op != Op::sum && recipe.op != Op::mean)) return nullptr;
  // clang-format off
  switch (recipe.input) {
    case DType::f64: return fused_sum<F64>;
    case DType::f32: return fused_sum<F32>;
    case DType::f16: return fused_sum<F16>;
    case DType::bf16: return fused_sum<BF16>;
    default: return nullptr;
  }
  // clang-format on
}
#else
FusedSum fused_sum_for(const Recipe& /*recipe*/) { return nullptr; }
#endif

}  // namespace dictcomm::detail
