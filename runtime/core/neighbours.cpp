#include "runtime/core/neighbours.hpp"

#include <algorithm>

#include "transports/router.hpp"

namespace dictcomm::detail {
namespace {

/// Sends each of the others `message(position)`, and gives theirs.
template <class Message>
std::vector<ByteView> swap_within(Group& group, std::span<const int> host, Message message) {
  std::vector<ByteView> answers(host.size());
  group.release();
  for (std::size_t i = 0; i < host.size(); ++i) {
    if (host[i] == group.rank()) continue;
    group.send_eager(host[i], message(i));
    group.fetch_eager(host[i], answers[i]);
  }
  group.wait();
  return answers;
}

}  // namespace

std::vector<Neighbour> meet_neighbours(Group& group) {
  // Mailboxes for all pairs of more ranks would take too much memory, and UCX has shared memory of its own.
  const std::span<const int> host = group.hosts().ranks_on(group.hosts().of(group.rank()));
  if (host.size() == 1 || host.size() > group.settings().mapped_ranks) return {};

  const Transport::Mapping mine = map_mailboxes(*group.transport(), host.size());
  ByteWriter key;
  key.put_block(mine.key);
  const std::vector<ByteView> keys = swap_within(group, host, [&key](std::size_t /*position*/) { return key.view(); });
  std::vector<Neighbour> neighbours;
  for (std::size_t i = 0; i < host.size(); ++i) {
    const ByteView theirs = host[i] != group.rank() ? ByteReader(keys[i]).get_block() : ByteView();
    neighbours.push_back({host[i], theirs.empty() ? nullptr : group.transport()->attach(host[i], theirs)});
  }

  const std::vector<ByteView> answers = swap_within(group, host, [&](std::size_t position) {
    return bytes_of(neighbours[position].memory != nullptr ? "attached" : "unmapped");
  });
  for (std::size_t i = 0; i < host.size(); ++i) {
    if (text_of(answers[i]) != "attached") neighbours[i].memory = nullptr;
  }
  if (std::ranges::count(neighbours, nullptr, &Neighbour::memory) == std::ssize(neighbours)) return {};
  std::ranges::find(neighbours, group.rank(), &Neighbour::rank)->memory = mine.data;
  return neighbours;
}

}  // namespace dictcomm::detail
