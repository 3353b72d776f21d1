#include "tests/serialization/foreign.hpp"

#include <cereal/types/vector.hpp>

namespace foreign {

struct Linear : Layer {
  std::vector<float> weights;

  std::string describe() const override {
    std::string text = "linear";
    for (const float weight : weights) text += ' ' + std::to_string(weight);
    return text;
  }
  template <class Archive>
  void serialize(Archive& archive) {
    archive(weights);
  }
};

Layer::~Layer() = default;

std::shared_ptr<Layer> make_linear(std::vector<float> weights) {
  const auto layer = std::make_shared<Linear>();
  layer->weights = std::move(weights);
  return layer;
}

template <class Archive>
void Compiled::serialize(Archive& archive) {
  archive(steps);
}
template void Compiled::serialize(cereal::BinaryOutputArchive&);
template void Compiled::serialize(cereal::BinaryInputArchive&);

std::uint64_t read_size(cereal::BinaryInputArchive& archive) {
  std::uint64_t size = 0;
  archive.loadBinary(&size, sizeof size);
  return size;
}

}  // namespace foreign

CEREAL_REGISTER_TYPE(foreign::Linear)
CEREAL_REGISTER_POLYMORPHIC_RELATION(foreign::Layer, foreign::Linear)
