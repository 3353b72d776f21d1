#include "transports/bootstrap/messages.hpp"

#include <fmt/format.h>

namespace dictcomm::detail::rendezvous {
namespace {

constexpr std::string_view kMagic = "DCRV";
constexpr std::size_t kMarkBytes = 6;
constexpr std::size_t kHeaderBytes = 16;
constexpr std::size_t kLongestHello = kLongestToken + 128 + 40 * kMostAddresses;
constexpr std::uint64_t kLongestBody = std::uint64_t{1} << 32;

Bytes to_bytes(ByteView bytes) { return {bytes.begin(), bytes.end()}; }

void put_field(ByteWriter& out, ByteView field) {
  out.put(std::uint64_t{field.size()});
  out.append(field);
}

ByteView get_field(ByteReader& in) { return in.take(in.get<std::uint64_t>()); }

int get_rank(ByteReader& in) {
  const int rank = in.get<int>();
  if (rank < 0) throw_corrupt("a message names a negative rank");
  return rank;
}

Message parse_body(std::uint16_t kind, ByteReader& in) {
  if (kind == 0) {
    return Hello{get_rank(in),
                 get_rank(in),
                 in.get<std::uint64_t>(),
                 std::string(text_of(get_field(in))),
                 in.get<std::uint16_t>(),
                 in.get<std::uint64_t>(),
                 to_bytes(get_field(in))};
  }
  if (kind == 1) return Admitted{get_rank(in), to_bytes(get_field(in)), get_rank(in)};
  if (kind == 2) return Part{get_rank(in), to_bytes(get_field(in))};
  if (kind == 4) return TimeUp{};
  if (kind != 3) throw_corrupt("a message is of no known kind");
  Failure failure{.text = std::string(text_of(get_field(in)))};
  while (in.left() != 0) failure.ranks.push_back(get_rank(in));
  return failure;
}

std::optional<Message> take_up_to(ByteView& bytes, std::uint64_t longest_body) {
  const std::optional<Envelope> envelope = take_envelope(bytes, longest_body);
  if (!envelope) return std::nullopt;
  ByteReader body(envelope->body);
  Message message = parse_body(envelope->kind, body);
  if (body.left() != 0) throw_corrupt("a message has bytes to spare");
  return message;
}

}  // namespace

Bytes version_mark() {
  ByteWriter out;
  out.append(bytes_of(kMagic));
  out.put(kVersion);
  return to_bytes(out.view());
}

std::optional<std::uint16_t> version_of(ByteView bytes) {
  if (bytes.size() < kMarkBytes || is_foreign(bytes)) return std::nullopt;
  return ByteReader(bytes.subspan(kMagic.size())).get<std::uint16_t>();
}

bool is_foreign(ByteView bytes) { return !kMagic.starts_with(text_of(bytes).substr(0, kMagic.size())); }

void write_envelope(const Envelope& envelope, ByteWriter& out) {
  out.append(version_mark());
  out.put(envelope.kind);
  put_field(out, envelope.body);
}

Bytes encode_message(const Message& message) {
  ByteWriter body;
  if (const auto* hello = std::get_if<Hello>(&message)) {
    body.put(hello->rank);
    body.put(hello->size);
    body.put(hello->patience_ms);
    put_field(body, bytes_of(hello->token));
    body.put(hello->spare_for);
    body.put(hello->host);
    put_field(body, hello->contact);
  } else if (const auto* admitted = std::get_if<Admitted>(&message)) {
    body.put(admitted->parent);
    put_field(body, admitted->contact);
    body.put(admitted->depth);
  } else if (const auto* part = std::get_if<Part>(&message)) {
    body.put(part->rank);
    put_field(body, part->bytes);
  } else if (const auto* failure = std::get_if<Failure>(&message)) {
    put_field(body, bytes_of(failure->text));
    for (const int rank : failure->ranks) body.put(rank);
  }
  ByteWriter out;
  write_envelope({static_cast<std::uint16_t>(message.index()), body.view()}, out);
  return to_bytes(out.view());
}

std::optional<Envelope> take_envelope(ByteView& bytes, std::uint64_t longest_body) {
  if (is_foreign(bytes)) throw Error(Errc::bootstrap, "it does not speak dictcomm's rendezvous protocol");
  if (const std::uint16_t version = version_of(bytes).value_or(kVersion); version != kVersion) {
    throw Error(Errc::bootstrap, fmt::format("it speaks version {} of the rendezvous protocol and this process version "
                                             "{}; run the same dictcomm on all ranks",
                                             version, kVersion));
  }
  if (bytes.size() < kHeaderBytes) return std::nullopt;
  ByteReader in(bytes.subspan(kMarkBytes));
  const auto kind = in.get<std::uint16_t>();
  const auto length = in.get<std::uint64_t>();
  if (length > longest_body) {
    throw Error(Errc::bootstrap, fmt::format("its message of {} bytes is over the limit of {}", length, longest_body));
  }
  if (length > in.left()) return std::nullopt;
  bytes = in.rest().subspan(length);
  return Envelope{kind, in.take(length)};
}

std::optional<Message> take_message(ByteView& bytes) { return take_up_to(bytes, kLongestBody); }
std::optional<Message> take_greeting(ByteView& bytes) { return take_up_to(bytes, kLongestHello); }

}  // namespace dictcomm::detail::rendezvous
