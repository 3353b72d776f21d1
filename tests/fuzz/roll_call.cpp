// The control messages that follow a death, as one rank hears them from its neighbours.
#include "transports/membership/roll_call.hpp"

#include <algorithm>
#include <string>

#include "tests/fuzz/targets.hpp"

namespace dictcomm::fuzz {
namespace {

namespace control = detail::control;

// An input is the world's size less one, this rank, and then a sender before each message.
void run(ByteView input) {
  ByteReader reader(input);
  const int size = reader.get<std::uint8_t>() + 1;
  const int rank = reader.get<std::uint8_t>() % size;
  control::RollCall roll(rank, size);
  std::vector<bool> is_accounted_for(size);
  std::vector<int> dead;
  is_accounted_for[rank] = true;
  for (ByteView rest = reader.rest(); !rest.empty();) {
    const int sender = std::to_integer<int>(rest[0]) % size;
    rest = rest.subspan(1);
    const auto message = control::take_message(rest, size);
    if (!message) break;
    if (const auto* death = std::get_if<control::Death>(&*message)) {
      roll.add(*death);
      is_accounted_for[death->rank] = true;
      if (std::ranges::count(dead, death->rank) == 0) dead.push_back(death->rank);
    } else if (const auto* answer = std::get_if<control::Roll>(&*message)) {
      roll.hear(sender, *answer);
      for (int i = 0; i < answer->count; ++i) is_accounted_for[(sender + i) % size] = true;
    }
    roll.advance();
    int count = 0;
    while (count < size && is_accounted_for[(rank + count) % size]) ++count;
    require(roll.count() == count, "the count is not that of the ranks accounted for");
  }
  std::ranges::sort(dead);
  require(roll.failure(detail::RankNames(std::vector<std::string>(size))).ranks() == dead,
          "the error does not name the dead");
}

std::vector<Bytes> seeds() {
  ByteWriter out;
  out.put(std::uint8_t{6});
  for (const auto& [sender, message] : std::vector<std::pair<std::uint8_t, control::Message>>{
           {0, control::Death{1, "was killed"}}, {4, control::Roll{4}}, {2, control::Roll{2}}}) {
    out.put(sender);
    write_message(message, out);
  }
  return {seed(7, out.view())};
}

}  // namespace

const Target roll_call{run, seeds};

}  // namespace dictcomm::fuzz
