#include "transports/membership/messages.hpp"

#include "transports/bootstrap/messages.hpp"

namespace dictcomm::detail::control {
namespace {

int get_rank(ByteReader& reader, int world_size) {
  const std::uint64_t rank = reader.get_count();
  if (rank >= static_cast<std::uint64_t>(world_size)) throw_corrupt("a control message names a rank outside the world");
  return static_cast<int>(rank);
}

Notice get_notice(ByteReader& reader, int world_size) {
  Notice notice{reader.get_count(), reader.get_enum(Errc::bootstrap), {}, std::string(reader.get_text())};
  if (notice.code <= Errc::overflow) throw_corrupt("a control message reports a recoverable error");
  while (reader.left() != 0) notice.ranks.push_back(get_rank(reader, world_size));
  return notice;
}

Wait get_wait(ByteReader& reader, int world_size) {
  Wait wait{get_rank(reader, world_size),   reader.get_count(),
            get_rank(reader, world_size),   reader.get_count(),
            std::string(reader.get_text()), {}};
  while (reader.left() != 0) wait.transfers.insert({get_rank(reader, world_size), reader.get_count()});
  return wait;
}

}  // namespace

// The kind on the envelope is the position in Message.
void write_message(const Message& message, ByteWriter& out) {
  ByteWriter body;
  if (const auto* hello = std::get_if<Hello>(&message)) {
    body.put(hello->secret);
    body.put_count(hello->from);
  } else if (const auto* notice = std::get_if<Notice>(&message)) {
    body.put_count(notice->completed);
    body.put(static_cast<std::uint8_t>(notice->code));
    body.put_text(std::string_view(notice->reason).substr(0, kLongestReason));
    for (std::size_t i = 0; i < notice->ranks.size() && body.size() < kLongestMessage / 2; ++i)
      body.put_count(notice->ranks[i]);
  } else if (const auto* status = std::get_if<Status>(&message)) {
    body.put_count(status->rank);
    body.put_count(status->serial);
    body.put_count(status->entered);
    body.put(status->is_waiting);
  } else if (const auto* withdrawal = std::get_if<Withdrawal>(&message)) {
    body.put_count(withdrawal->call);
  } else if (const auto* death = std::get_if<Death>(&message)) {
    body.put_count(death->rank);
    body.put_text(std::string_view(death->fate).substr(0, kLongestReason));
  } else if (const auto* roll = std::get_if<Roll>(&message)) {
    body.put_count(roll->count - 1);
  } else if (const auto* wait = std::get_if<Wait>(&message)) {
    body.put_count(wait->rank);
    body.put_count(wait->serial);
    body.put_count(wait->peer);
    body.put_count(wait->collectives);
    body.put_text(std::string_view(wait->title).substr(0, kLongestReason));
    for (const auto& [peer, count] : wait->transfers) {
      body.put_count(peer);
      body.put_count(count);
    }
  }
  rendezvous::write_envelope({static_cast<std::uint16_t>(message.index()), body.view()}, out);
}

std::optional<Message> take_message(ByteView& bytes, int world_size) {
  const auto envelope = rendezvous::take_envelope(bytes, kLongestMessage);
  if (!envelope) return std::nullopt;
  ByteReader body(envelope->body);
  // clang-format off
  switch (envelope->kind) {
    case 0: return Hello{body.get<Secret>(), get_rank(body, world_size)};
    case 1: return Welcome{};
    case 2: return Farewell{};
    case 3: return get_notice(body, world_size);
    case 4: return Query{};
    case 5: return Status{get_rank(body, world_size), body.get_count(), body.get_count(), body.get_enum(true)};
    case 6: return Withdrawal{body.get_count()};
    case 7: return Death{get_rank(body, world_size), std::string(body.get_text())};
    case 8: return Roll{get_rank(body, world_size) + 1};
    case 9: return get_wait(body, world_size);
    default: throw_corrupt("a control message is of no known kind");
  }
  // clang-format on
}

}  // namespace dictcomm::detail::control
