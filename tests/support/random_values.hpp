#pragma once
#include <cstdint>
#include <initializer_list>
#include <string>

#include <dictcomm/dictcomm.hpp>

namespace dictcomm::test {

/// Makes values from a seed, so that every rank can work out what any other holds.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits();
  int below(std::size_t bound) { return static_cast<int>(bits() % bound); }
  bool one_in(int times) { return below(times) == 0; }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  DType dtype();
  /// Any bytes, zero among them, in lengths on both sides of what a Key holds inline.
  std::string text();
  /// A tensor of any bits, either contiguous or with gaps, reversed axes or its axes in the opposite order.
  Tensor tensor(DType dtype, const Shape& shape);
  /// Every kind of value, nested up to `depth` levels.
  Dict dict(int depth = 3);

 private:
  Value value(int depth);

  std::uint64_t state_;
};

}  // namespace dictcomm::test
