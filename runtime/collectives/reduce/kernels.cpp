#include "runtime/collectives/reduce/kernels.hpp"

#include <array>

namespace dictcomm::detail {
namespace {

template <class T, class W>
DICTCOMM_ELEMENTWISE void widen_loop(const void* input, void* wide, std::size_t count, double weight) {
  for (std::size_t i = 0; i < count; ++i) static_cast<W*>(wide)[i] = widen<W>(static_cast<const T*>(input)[i], weight);
}

template <Op O, class W>
DICTCOMM_ELEMENTWISE void combine_loop(const void* left, const void* right, void* wide, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    static_cast<W*>(wide)[i] = combine<O>(static_cast<const W*>(left)[i], static_cast<const W*>(right)[i]);
  }
}

template <class T>
DICTCOMM_ELEMENTWISE bool finite_loop(const void* elements, std::size_t count) {
  using Lane = std::conditional_t<sizeof(T) < 8, std::uint32_t, std::uint64_t>;
  Lane non_finite = 0;
  for (std::size_t i = 0; i < count; ++i) non_finite |= is_finite(static_cast<const T*>(elements)[i]) ? 0 : ~Lane{0};
  return non_finite == 0;
}

template <class W, class T>
DICTCOMM_ELEMENTWISE bool finish_loop(const void* wide, void* output, std::size_t count, double denominator) {
  const auto* in = static_cast<const W*>(wide);
  auto* out = static_cast<T*>(output);
  std::uint64_t misfits = 0;
  if constexpr (kIsExact<T>) {
    for (std::size_t i = 0; i < count; ++i) {
      misfits += fits<T>(in[i]) ? 0 : 1;
      out[i] = narrow<T>(in[i]);
    }
  } else if (denominator == 1) {
    for (std::size_t i = 0; i < count; ++i) out[i] = narrow<T>(in[i]);
  } else {
    for (std::size_t i = 0; i < count; ++i) out[i] = narrow<T>(divide(in[i], denominator));
  }
  return misfits == 0;
}

/// Compiles a loop for each instruction set, and picks one when the program runs.
template <auto Loop, class Signature = std::remove_pointer_t<decltype(Loop)>>
struct Clones;

template <auto Loop, class Result, class... Arguments>
struct Clones<Loop, Result(Arguments...)> {
  static Result baseline(Arguments... arguments) { return Loop(arguments...); }
#ifdef __x86_64__
  __attribute__((target("avx2"))) static Result avx2(Arguments... arguments) { return Loop(arguments...); }
  static auto best() { return __builtin_cpu_supports("avx2") ? avx2 : baseline; }
#else
  static auto best() { return baseline; }
#endif
};

template <class W>
auto combine_kernel(Op op) {
  if (op == Op::sum || op == Op::mean) return Clones<combine_loop<Op::sum, W>>::best();
  if (op == Op::product) return Clones<combine_loop<Op::product, W>>::best();
  if constexpr (kHasBitwiseOps<W>) {
    if (op == Op::bit_and) return Clones<combine_loop<Op::bit_and, W>>::best();
    if (op == Op::bit_or) return Clones<combine_loop<Op::bit_or, W>>::best();
    if (op == Op::bit_xor) return Clones<combine_loop<Op::bit_xor, W>>::best();
  }
  if (op == Op::min || op == Op::all) return Clones<combine_loop<Op::min, W>>::best();
  return Clones<combine_loop<Op::max, W>>::best();
}

#if defined(__x86_64__)
constexpr std::uint64_t kLooseFloatBits = 0xe040;  // MXCSR: flush to zero, rounding mode, denormals are zero
std::uint64_t float_control() { return __builtin_ia32_stmxcsr(); }
void set_float_control(std::uint64_t bits) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kLooseFloatBits = 0x1c00000;  // FPCR: flush to zero, rounding mode
std::uint64_t float_control() {
  std::uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_control(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
#error "dictcomm runs on x86-64 and AArch64"
#endif

Kernels make_kernels(const Recipe& recipe) {
  return with_wide_type(recipe.wide, [&recipe]<class W>(W /*zero*/) {
    Kernels kernels{sizeof(W),
                    false,
                    nullptr,
                    combine_kernel<W>(recipe.op),
                    Clones<finite_loop<W>>::best(),
                    nullptr,
                    fused_sum_for(recipe)};
    with_element_type(recipe.input, [&kernels]<class T>(T /*zero*/) {
      kernels.input_is_wide = std::is_same_v<T, W> && !kIsExact<W>;
      if constexpr (kWidensTo<T, W>) kernels.widen = Clones<widen_loop<T, W>>::best();
    });
    with_element_type(recipe.output, [&kernels]<class T>(T /*zero*/) {
      if constexpr (kNarrowsTo<W, T>) kernels.finish = Clones<finish_loop<W, T>>::best();
    });
    return kernels;
  });
}

}  // namespace

const Kernels& kernels_for(const Recipe& recipe) {
  // Of an input and an operation, there are at most two wide types and two outputs.
  constexpr std::size_t kOps = static_cast<std::size_t>(kLastOp) + 1;
  const auto position = [](const Recipe& of) {
    return ((static_cast<std::size_t>(of.input) * kOps + static_cast<std::size_t>(of.op)) * 2 +
            (of.wide == Wide::f64 ? 1 : 0)) *
               2 +
           (of.output == of.input ? 1 : 0);
  };
  static const auto kTable = [&] {
    std::array<Kernels, kDTypeCount * kOps * 4> table{};
    for (std::size_t i = 0; i < table.size(); ++i) {
      const Recipe each =
          recipe_for(static_cast<DType>(i / 4 / kOps), static_cast<Op>(i / 4 % kOps), (i & 2) != 0, (i & 1) != 0);
      table[position(each)] = make_kernels(each);
    }
    return table;
  }();
  return kTable[position(recipe)];
}

bool all_finite(DType dtype, const void* elements, std::size_t count) {
  return with_element_type(dtype, [=]<class T>(T /*zero*/) { return Clones<finite_loop<T>>::best()(elements, count); });
}

StrictFloats::StrictFloats() : callers_(float_control()) {
  if ((callers_ & kLooseFloatBits) != 0) set_float_control(callers_ & ~kLooseFloatBits);
}

StrictFloats::~StrictFloats() {
  if ((callers_ & kLooseFloatBits) != 0) set_float_control(callers_);
}

}  // namespace dictcomm::detail
