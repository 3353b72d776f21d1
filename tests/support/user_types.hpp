// Types that a user might serialize with Cereal. Include this in one source file of a program.
#pragma once
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <cereal/types/map.hpp>
#include <cereal/types/polymorphic.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/vector.hpp>
#include <dictcomm/dictcomm.hpp>

namespace dictcomm::test {

struct Progress {
  int epoch = 0;
  bool best = false;
  std::string note;
  std::map<std::string, std::vector<float>> curves;

  bool operator==(const Progress&) const = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(epoch, best, CEREAL_NVP(note), curves);
  }
};

struct Schedule {
  virtual ~Schedule() = default;
  virtual double rate(int step) const = 0;
};

struct ConstantSchedule : Schedule {
  explicit ConstantSchedule(double given = 0) : value(given) {}
  double rate(int /*step*/) const override { return value; }
  template <class Archive>
  void serialize(Archive& archive) {
    archive(value);
  }
  double value;
};

struct WarmUpSchedule : Schedule {
  explicit WarmUpSchedule(int given = 1) : steps(given) {}
  double rate(int step) const override { return static_cast<double>(step) / steps; }
  template <class Archive>
  void serialize(Archive& archive) {
    archive(steps);
  }
  int steps;
};

struct Fragile {
  bool broken = false;

  template <class Archive>
  void serialize(Archive& archive) {
    if (broken) throw std::runtime_error("an open file cannot be saved");
    archive(broken);
  }
};

}  // namespace dictcomm::test

CEREAL_REGISTER_TYPE(dictcomm::test::ConstantSchedule)
CEREAL_REGISTER_TYPE(dictcomm::test::WarmUpSchedule)
CEREAL_REGISTER_POLYMORPHIC_RELATION(dictcomm::test::Schedule, dictcomm::test::ConstantSchedule)
CEREAL_REGISTER_POLYMORPHIC_RELATION(dictcomm::test::Schedule, dictcomm::test::WarmUpSchedule)
