// The interface of a library that uses Cereal, and has never seen a header of dictcomm's.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include <cereal/archives/binary.hpp>
#include <cereal/types/polymorphic.hpp>

#pragma GCC visibility push(default)
namespace foreign {

struct Layer {
  virtual ~Layer();
  virtual std::string describe() const = 0;
};

/// Of a class that only the library knows.
std::shared_ptr<Layer> make_linear(std::vector<float> weights);

/// The library has compiled its serialize() for Cereal's binary archives, and for no others.
struct Compiled {
  std::vector<short> steps;

  template <class Archive>
  void serialize(Archive& archive);
};

/// Reads a size as code does that lacks dictcomm's prologues.
std::uint64_t read_size(cereal::BinaryInputArchive& archive);

}  // namespace foreign
#pragma GCC visibility pop
