// The control messages that follow a death, as one rank hears them from its neighbours.
#include "transports/membership/roll_call.hpp"

#include <numeric>
#include <set>

#include "tests/fuzz/targets.hpp"

namespace dictcomm::fuzz {
namespace {

namespace control = detail::control;

// An input is the world's size less one, this rank, and then a sender before each message.
void run(ByteView input) {
  ByteReader reader(input);
  const int size = reader.get<std::uint8_t>() + 1;
  const int rank = reader.get<std::uint8_t>() % size;
  std::vector<int> members(size);
  std::iota(members.begin(), members.end(), 0);
  control::RollCall roll(0, rank, members);
  std::set<int> answered;
  std::set<int> lost;
  std::set<int> proved;
  for (ByteView rest = reader.rest(); !rest.empty();) {
    const int sender = std::to_integer<int>(rest[0]) % size;
    rest = rest.subspan(1);
    const auto message = control::take_message(rest, size);
    if (!message) break;
    const std::size_t weight = lost.size() + proved.size();
    if (const auto* loss = std::get_if<control::Loss>(&*message)) {
      roll.add(*loss);
      if (loss->id != rank) lost.insert(loss->id);
      if (loss->id != rank && loss->is_proved) proved.insert(loss->id);
      if (lost.size() + proved.size() != weight) answered.clear();
    } else if (const auto* answer = std::get_if<control::Roll>(&*message)) {
      roll.hear(sender, *answer);
      for (int i = 0; i < answer->count && answer->weight == weight && !lost.contains(sender); ++i)
        answered.insert((sender + i) % size);
    }
    roll.advance(0);
    int count = 1;
    while (count < size && answered.count((rank + count) % size) + lost.count((rank + count) % size) != 0) ++count;
    const std::optional<control::Roll> mine = roll.answer();
    require(mine && mine->count == count, "the count is not that of the ranks accounted for");
  }
  std::erase_if(members, [&lost](int id) { return lost.contains(id); });
  require(roll.present() == members, "the ranks present are not those that were never lost");
  require(roll.has_quorum() == (members.size() > lost.size() - proved.size()), "the quorum is no majority");
}

std::vector<Bytes> seeds() {
  ByteWriter out;
  out.put(std::uint8_t{6});
  for (const auto& [sender, message] : std::vector<std::pair<std::uint8_t, control::Message>>{
           {0, control::Loss{1, control::Loss::Kind::died, true, "was killed"}},
           {4, control::Roll{0, 2, 4, 0}},
           {2, control::Roll{0, 2, 2, 0}}}) {
    out.put(sender);
    write_message(message, out);
  }
  return {seed(7, out.view())};
}

}  // namespace

const Target roll_call{run, seeds};

}  // namespace dictcomm::fuzz
