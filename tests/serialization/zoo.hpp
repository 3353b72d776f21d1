// One of each way in which a type can use Cereal, with random contents.
#pragma once
#include <random>
#include <sstream>

#include <cereal/archives/binary.hpp>
#include <cereal/types/array.hpp>
#include <cereal/types/base_class.hpp>
#include <cereal/types/bitset.hpp>
#include <cereal/types/chrono.hpp>
#include <cereal/types/complex.hpp>
#include <cereal/types/deque.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/memory.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/set.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/tuple.hpp>
#include <cereal/types/variant.hpp>
#include <cereal/types/vector.hpp>

#include "tests/serialization/foreign.hpp"

namespace zoo {

using Random = std::mt19937_64;

template <class T>
std::vector<T> numbers(Random& random) {
  std::vector<T> items(random() % 5 == 0 ? random() % 300 : random() % 4);
  for (T& item : items) item = static_cast<T>(random() % 1000);
  return items;
}

/// Tells loading from saving by a list of Cereal's archives, as mlpack's matrices do.
struct Matrix {
  std::uint64_t rows = 0;
  std::vector<double> memory;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(rows);
    if constexpr (std::is_same_v<Archive, cereal::BinaryInputArchive>) memory.resize(rows);
    for (double& element : memory) archive(element);
  }
};

struct AsksTraits {
  std::vector<int> items;
  int way = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    using Output = cereal::BinaryOutputArchive;
    if constexpr (cereal::traits::is_same_archive<Archive, Output>::value) {
      archive(items, static_cast<int>(items.size()));
    } else {
      archive(items, way);
    }
  }
};

/// Its edges are deferred, and appended as they load.
struct Graph {
  struct Edges {
    std::vector<int> ends;

    void save(cereal::BinaryOutputArchive& archive) const { archive(ends); }
    void load(cereal::BinaryInputArchive& archive) {
      std::vector<int> more;
      archive(more);
      ends.insert(ends.end(), more.begin(), more.end());
    }
  } edges;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(cereal::defer(edges));
  }
};

struct Link {
  int item = 0;
  std::shared_ptr<Link> next;
  std::weak_ptr<Link> previous;

  template <class Archive>
  void serialize(Archive& archive) {  // NOLINT(misc-no-recursion)
    archive(item, next, previous);
  }
};

inline std::shared_ptr<Link> linked_list(int length) {
  std::shared_ptr<Link> first;
  for (int item = length; item > 0; --item) {
    first = std::make_shared<Link>(Link{item, first, {}});
    if (first->next) first->next->previous = first;
  }
  return first;
}

class Private {
 public:
  explicit Private(int given) : value_(given) {}
  int value() const { return value_; }

 private:
  friend class cereal::access;
  Private() = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(value_);
  }

  int value_ = 0;
};

struct Constructed {
  explicit Constructed(std::string given) : name(std::move(given)) {}
  std::string name;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(name);
  }
  template <class Archive>
  static void load_and_construct(Archive& archive, cereal::construct<Constructed>& construct) {
    std::string name;
    archive(name);
    construct(name);
  }
};

struct Minimal {
  long double value = 0;

  template <class Archive>
  std::string save_minimal(const Archive& /*archive*/) const {
    return std::to_string(value);
  }
  template <class Archive>
  void load_minimal(const Archive& /*archive*/, const std::string& text) {
    value = std::stold(text);
  }
};

struct Base {
  std::uint32_t version_seen = 0;

  template <class Archive>
  void serialize(Archive& archive, std::uint32_t version) {
    archive(version_seen);
    if (Archive::is_loading::value) version_seen += version;
  }
};

struct Side : virtual Base {
  template <class Archive>
  void serialize(Archive& archive, std::uint32_t /*version*/) {
    archive(cereal::virtual_base_class<Base>(this));
  }
};

struct Empty {
  template <class Archive>
  void serialize(Archive& /*archive*/) {}
};

/// Has a prologue of its own, which must not clash with any of dictcomm's.
struct Framed {
  std::int16_t value = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(value);
  }
};
template <class Archive>
void prologue(Archive& archive, const Framed& /*framed*/) {
  char mark = '[';
  archive(mark);
}

enum class Colour : std::uint8_t { red, green };

struct Zoo {
  Matrix matrix;
  AsksTraits asks;
  Graph graph;
  std::shared_ptr<Link> list;
  std::unique_ptr<Private> hidden;
  std::shared_ptr<Constructed> constructed;
  Minimal minimal;
  Side side;
  std::vector<Empty> empties;
  Framed framed;
  std::vector<std::shared_ptr<foreign::Layer>> layers;
  foreign::Compiled compiled;
  std::variant<int, std::string, Colour> variant;
  std::multimap<std::string, std::optional<std::deque<std::uint16_t>>> map;
  std::tuple<std::vector<bool>, std::bitset<70>, std::complex<float>, std::chrono::nanoseconds, std::array<char, 8>>
      rest;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(matrix, asks, graph, list, hidden, constructed, minimal, side, empties, framed, layers, compiled, variant,
            map, rest);
    archive.serializeDeferments();
  }
};

inline Zoo random_zoo(std::uint64_t seed) {
  Random random(seed);
  const auto text = [&random] {
    const std::vector<char> letters = numbers<char>(random);
    return std::string(letters.begin(), letters.end());
  };
  Zoo all;
  all.matrix.memory = numbers<double>(random);
  all.matrix.rows = all.matrix.memory.size();
  all.asks.items = numbers<int>(random);
  all.graph.edges.ends = numbers<int>(random);
  all.list = linked_list(static_cast<int>(random() % 50));
  if (random() % 2 == 0) all.hidden = std::make_unique<Private>(static_cast<int>(random() % 99));
  if (random() % 2 == 0) all.constructed = std::make_shared<Constructed>(text());
  all.minimal.value = static_cast<long double>(random() % 4096) / 8;
  all.empties.resize(random() % 5000);
  all.framed.value = static_cast<std::int16_t>(random());
  for (std::uint64_t count = random() % 6; count > 0; --count) {
    const bool is_shared = !all.layers.empty() && random() % 2 == 0;
    all.layers.push_back(is_shared ? all.layers[random() % all.layers.size()]
                                   : foreign::make_linear(numbers<float>(random)));
  }
  all.compiled.steps = numbers<short>(random);
  if (random() % 3 == 0) all.variant = text();
  if (random() % 3 == 0) all.variant = Colour::green;
  for (std::uint64_t count = random() % 4; count > 0; --count) {
    const std::vector<std::uint16_t> items = numbers<std::uint16_t>(random);
    all.map.emplace(text(), items.empty() ? std::nullopt : std::optional(std::deque(items.begin(), items.end())));
  }
  for (const int bit : numbers<int>(random)) std::get<0>(all.rest).push_back(bit % 2 == 0);
  std::get<1>(all.rest) = random();
  std::get<2>(all.rest) = {static_cast<float>(random() % 9), -0.F};
  std::get<3>(all.rest) = std::chrono::nanoseconds(random() >> 1);
  return all;
}

template <class Output = cereal::BinaryOutputArchive, class T>
std::string saved_by_cereal(const T& object) {
  std::ostringstream out;
  Output{out}(object);
  return out.str();
}

template <class Input = cereal::BinaryInputArchive, class T>
void load_by_cereal(T& object, const std::string& bytes) {
  std::istringstream in(bytes);
  Input{in}(object);
}

/// All that a Zoo holds, with the sharing of its pointers; and what loading sets but saving does not read.
inline std::string fingerprint(const Zoo& all) {
  return saved_by_cereal(all) + std::to_string(all.asks.way) + ' ' + std::to_string(all.matrix.memory.size());
}

inline std::string fingerprint_through_cereal(std::uint64_t seed) {
  Zoo loaded;
  load_by_cereal(loaded, saved_by_cereal(random_zoo(seed)));
  return fingerprint(loaded);
}

}  // namespace zoo

CEREAL_CLASS_VERSION(zoo::Base, 3)
