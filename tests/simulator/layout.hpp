#pragma once
#include <vector>

#include "tests/runtime/reference.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::sim {

/// What the ranks of a trainer agree on for one of its reductions: paths, types and operations, but not the values.
class Layout {
 public:
  struct Traits {
    bool in_place = false;
    bool is_nested = false;
    bool is_ragged = false;  ///< ranks lack some keys, which differ from call to call
    bool is_weighted = false;
    bool has_rules = false;
    bool has_nans = false;
    int largest_tensor = 0;  ///< in elements; 0 for plain numbers only
  };

  static Traits any_traits(test::Random& random);
  Layout(test::Random& random, const Traits& traits);

  const Traits& traits() const { return traits_; }
  /// Such as "nested ragged".
  std::string name() const;
  /// One rank's input for one call.
  test::RankInput fill(test::Random& random) const;

 private:
  struct Node {
    Key key;
    enum class Kind { real, integer, tensor, dict, list } kind = Kind::real;
    bool is_tagged = false;
    DType dtype = DType::f32;
    std::vector<std::int64_t> shape{};
    std::vector<Node> children{};
  };

  Node make_node(test::Random& random, std::vector<Key>& path, Op op);
  Value fill(test::Random& random, const Node& node) const;
  double real(test::Random& random) const;

  Traits traits_;
  ReduceOptions options_;
  Node root_{"", Node::Kind::dict};
};

/// Gives `kept` the contents of `fresh` as a trainer would, which keeps its dict and its tensors from step to step.
void refill(Dict& kept, const Dict& fresh);

}  // namespace dictcomm::sim
