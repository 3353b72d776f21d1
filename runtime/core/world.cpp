#include "runtime/core/world.hpp"

#include <map>

namespace dictcomm::detail {

World World::of(const std::vector<int>& ranks) const {
  World world = *this;
  world.rank = static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
  world.size = static_cast<int>(ranks.size());
  world.name = name.of(ranks);
  world.hosts.clear();
  std::map<int, int> numbers;
  for (const int member : ranks) world.hosts.push_back(numbers.emplace(hosts[member], numbers.size()).first->second);
  world.originals.clear();
  for (const int member : ranks) world.originals.push_back(original(member));
  world.settings.pool_bytes.reset();  // a later connect() may have set another
  return world;
}

}  // namespace dictcomm::detail
