#include "tests/support/random_values.hpp"

#include <bit>
#include <memory>
#include <vector>

#include "tests/support/elements.hpp"

namespace dictcomm::test {

std::uint64_t Random::bits() {
  // Two steps of a linear congruential generator, whose upper halves are its good bits.
  const auto step = [this] { return (state_ = state_ * 6364136223846793005ULL + 1442695040888963407ULL) >> 32; };
  const std::uint64_t high = step();
  return (high << 32 | step()) ^ high;
}

DType Random::dtype() { return formats()[below(formats().size())].dtype; }

std::string Random::text() {
  std::string made(below(one_in(4) ? 100 : 8), '\0');
  for (char& letter : made) letter = static_cast<char>(bits());
  return made;
}

Tensor Random::tensor(DType dtype, const Shape& shape) {
  const bool plain = one_in(2), transposed = !plain && one_in(2);
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t span = 1, origin = 0;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const std::size_t axis = transposed ? i : shape.size() - 1 - i;
    const std::int64_t step = plain ? span : span * one_of({1, 1, 2});
    const bool reversed = !plain && shape[axis] > 0 && one_in(4);
    strides[axis] = reversed ? -step : step;
    if (reversed) origin += (shape[axis] - 1) * step;
    span = step * (shape[axis] > 0 ? shape[axis] : 1);
  }
  const std::int64_t item = std::int64_t{format_of(dtype).bytes} * format_of(dtype).components();
  const auto storage = std::make_shared<Bytes>(span * item);
  for (std::byte& byte : *storage) byte = static_cast<std::byte>(below(dtype == DType::boolean ? 2 : 256));
  return Tensor::view(storage->data() + origin * item, dtype, shape, strides, {}, storage);
}

Dict Random::dict(int depth) {
  Dict made;
  for (int left = below(7); left > 0; --left) {
    const Key key = one_in(4) ? Key(static_cast<std::int64_t>(bits()) >> below(64)) : Key(text());
    made[key] = value(depth);
  }
  return made;
}

Value Random::value(int depth) {
  switch (below(depth > 0 ? 12 : 9)) {
    case 0:
      return {};
    case 1:
      return one_in(2);
    case 2:
      return static_cast<std::int64_t>(bits());
    case 3:
      return std::bit_cast<double>(bits() | (one_in(4) ? 0x7ffULL << 52 : 0));
    case 4:
      return text();
    case 5:
      return Bytes(below(200), static_cast<std::byte>(bits()));
    case 6:
    case 7:
    case 8: {
      std::vector<std::int64_t> shape(below(one_in(8) ? 8 : 4));
      for (std::int64_t& extent : shape) extent = below(shape.size() > 3 ? 3 : 8);
      return tensor(dtype(), shape);
    }
    case 9: {
      List list(below(4));
      for (Value& item : list) item = value(depth - 1);
      return list;
    }
    case 10:
      return dict(depth - 1);
    default:
      return Value::tagged(one_of({"tuple", "set", "a.longer.name.for.some.type"}), value(depth - 1));
  }
}

}  // namespace dictcomm::test
