#include "transports/bootstrap/messages.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>

#include <dictcomm/error.hpp>

namespace dictcomm::detail::rendezvous {
namespace {

constexpr std::byte kMagic[] = {std::byte{'D'}, std::byte{'C'}, std::byte{'R'}, std::byte{'V'}};
constexpr std::size_t kMarkBytes = 6;
constexpr std::size_t kHeaderBytes = 16;

[[noreturn]] void malformed() { throw Error(Errc::bootstrap, "it sent a malformed message"); }

struct Writer {
  void number(std::uint64_t value, int width) {
    for (int i = 0; i < width; ++i) bytes.push_back(static_cast<std::byte>(value >> (8 * i)));
  }
  void rank(int value) { number(static_cast<std::uint64_t>(value), 4); }
  void field(std::span<const std::byte> data) {
    number(data.size(), 8);
    bytes.insert(bytes.end(), data.begin(), data.end());
  }

  void operator()(const Hello& hello) {
    rank(hello.rank);
    rank(hello.size);
    number(hello.patience_ms, 8);
    field(std::as_bytes(std::span(hello.token)));
    number(hello.spare_for, 2);
  }
  void operator()(const Admitted& /*admitted*/) {}
  void operator()(const Parts& message) {
    for (const Bytes& part : message.parts) field(part);
  }
  void operator()(const Failure& failure) {
    field(std::as_bytes(std::span(failure.text)));
    for (const int each : failure.ranks) rank(each);
  }

  Bytes bytes;
};

struct Reader {
  std::span<const std::byte> take(std::uint64_t count) {
    if (count > rest.size()) malformed();
    const auto taken = rest.first(count);
    rest = rest.subspan(count);
    return taken;
  }
  std::uint64_t number(std::size_t width) {
    const auto digits = take(width);
    std::uint64_t value = 0;
    for (std::size_t i = 0; i < width; ++i) value |= std::to_integer<std::uint64_t>(digits[i]) << (8 * i);
    return value;
  }
  int rank() {
    const std::uint64_t value = number(4);
    if (value > INT_MAX) malformed();
    return static_cast<int>(value);
  }
  std::span<const std::byte> field() { return take(number(8)); }
  std::string text() {
    const auto data = field();
    return {reinterpret_cast<const char*>(data.data()), data.size()};
  }

  std::span<const std::byte> rest;
};

Message parse_body(std::uint64_t kind, Reader& in) {
  switch (kind) {
    case 0:
      return Hello{in.rank(), in.rank(), in.number(8), in.text(), static_cast<std::uint16_t>(in.number(2))};
    case 1:
      return Admitted{};
    case 2: {
      Parts message;
      while (!in.rest.empty()) {
        const auto part = in.field();
        message.parts.emplace_back(part.begin(), part.end());
      }
      return message;
    }
    case 3: {
      Failure failure{.text = in.text()};
      while (!in.rest.empty()) failure.ranks.push_back(in.rank());
      return failure;
    }
    default:
      malformed();
  }
}

}  // namespace

Bytes version_mark() {
  Writer out{Bytes(std::begin(kMagic), std::end(kMagic))};
  out.number(kVersion, 2);
  return std::move(out.bytes);
}

std::optional<std::uint16_t> version_of(std::span<const std::byte> bytes) {
  if (bytes.size() < kMarkBytes || is_foreign(bytes)) return std::nullopt;
  return static_cast<std::uint16_t>(Reader{bytes.subspan(sizeof kMagic)}.number(2));
}

bool is_foreign(std::span<const std::byte> bytes) {
  const auto magic = bytes.first(std::min(bytes.size(), sizeof kMagic));
  return !std::equal(magic.begin(), magic.end(), kMagic);
}

Bytes encode_message(const Message& message) {
  Writer body;
  std::visit(body, message);
  Writer out{version_mark()};
  out.number(message.index(), 2);
  out.field(body.bytes);
  return std::move(out.bytes);
}

std::optional<Parsed> parse_message(std::span<const std::byte> bytes, std::uint64_t longest_body) {
  if (is_foreign(bytes)) throw Error(Errc::bootstrap, "it does not speak dictcomm's rendezvous protocol");
  if (const std::uint16_t version = version_of(bytes).value_or(kVersion); version != kVersion) {
    throw Error(Errc::bootstrap, fmt::format("it speaks version {} of the rendezvous protocol and this process version "
                                             "{}; run the same dictcomm on all ranks",
                                             version, kVersion));
  }
  if (bytes.size() < kHeaderBytes) return std::nullopt;
  Reader header{bytes.subspan(kMarkBytes)};
  const std::uint64_t kind = header.number(2);
  const std::uint64_t length = header.number(8);
  if (length > longest_body) {
    throw Error(Errc::bootstrap, fmt::format("its message of {} bytes is over the limit of {}", length, longest_body));
  }
  if (length > header.rest.size()) return std::nullopt;
  Reader body{header.take(length)};
  Parsed parsed{parse_body(kind, body), kHeaderBytes + length};
  if (!body.rest.empty()) malformed();
  return parsed;
}

}  // namespace dictcomm::detail::rendezvous
