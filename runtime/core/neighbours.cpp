#include "runtime/core/neighbours.hpp"

#include <algorithm>

#include "transports/router.hpp"

namespace dictcomm::detail {
namespace {

/// Sends each of the others `message(position)`, and gives theirs.
template <class Message>
std::vector<ByteView> swap_within(Group& group, std::span<const int> block, Message message) {
  std::vector<ByteView> answers(block.size());
  group.release();
  for (std::size_t i = 0; i < block.size(); ++i) {
    if (block[i] == group.rank()) continue;
    group.send_eager(block[i], message(i));
    group.fetch_eager(block[i], answers[i]);
  }
  group.wait();
  return answers;
}

}  // namespace

std::vector<Neighbour> meet_neighbours(Group& group) {
  const std::size_t most = group.settings().mapped_ranks;
  if (most < 2) return {};
  std::span<const int> block = group.hosts().ranks_on(group.hosts().of(group.rank()));
  block = block.subspan(group.hosts().position(group.rank()) / most * most);
  block = block.first(std::min(most, block.size()));
  if (block.size() == 1) return {};

  const Transport::Mapping mine = map_mailboxes(*group.transport(), block.size());
  ByteWriter key;
  key.put_block(mine.key);
  const std::vector<ByteView> keys = swap_within(group, block, [&key](std::size_t /*position*/) { return key.view(); });
  std::vector<Neighbour> neighbours;
  for (std::size_t i = 0; i < block.size(); ++i) {
    const ByteView theirs = block[i] != group.rank() ? ByteReader(keys[i]).get_block() : ByteView();
    neighbours.push_back({block[i], theirs.empty() ? nullptr : group.transport()->attach(block[i], theirs)});
  }

  const std::vector<ByteView> answers = swap_within(group, block, [&](std::size_t position) {
    return bytes_of(neighbours[position].memory != nullptr ? "attached" : "unmapped");
  });
  for (std::size_t i = 0; i < block.size(); ++i) {
    if (text_of(answers[i]) != "attached") neighbours[i].memory = nullptr;
  }
  if (std::ranges::count(neighbours, nullptr, &Neighbour::memory) == std::ssize(neighbours)) return {};
  std::ranges::find(neighbours, group.rank(), &Neighbour::rank)->memory = mine.data;
  return neighbours;
}

}  // namespace dictcomm::detail
