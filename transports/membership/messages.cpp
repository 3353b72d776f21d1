#include "transports/membership/messages.hpp"

#include <utility>

#include "transports/bootstrap/messages.hpp"

namespace dictcomm::detail::control {
namespace {

void put_counts(ByteWriter& out, auto... counts) { (out.put_count(counts), ...); }
void put_reason(ByteWriter& out, std::string_view text) { out.put_text(text.substr(0, kLongestReason)); }

void put(ByteWriter& /*out*/, const Welcome& /*welcome*/) {}
void put(ByteWriter& /*out*/, const Farewell& /*farewell*/) {}
void put(ByteWriter& /*out*/, const Unlink& /*unlink*/) {}
void put(ByteWriter& out, const Retirement& retirement) { put_counts(out, retirement.epoch); }
void put(ByteWriter& out, const Roll& roll) {
  put_counts(out, roll.epoch, roll.weight, roll.count - 1, roll.committed);
}
void put(ByteWriter& out, const Query& query) { put_counts(out, query.epoch); }
void put(ByteWriter& out, const Withdrawal& withdrawal) { put_counts(out, withdrawal.epoch, withdrawal.call); }

void put(ByteWriter& out, const Hello& hello) {
  out.put(hello.secret);
  put_counts(out, hello.from);
}

void put(ByteWriter& out, const Loss& loss) {
  put_counts(out, loss.id);
  out.put(loss.kind);
  out.put(loss.is_proved);
  put_reason(out, loss.fate);
}

void put(ByteWriter& out, const Verdict& verdict) {
  put_counts(out, verdict.epoch, verdict.committed);
  for (const int id : verdict.members) put_counts(out, id);
}

void put(ByteWriter& out, const Beats& beats) {
  for (const std::uint64_t count : beats.counts) put_counts(out, count);
}

void put(ByteWriter& out, const Notice& notice) {
  put_counts(out, notice.epoch, notice.completed);
  out.put(static_cast<std::uint8_t>(notice.code));
  put_reason(out, notice.reason);
  for (std::size_t i = 0; i < notice.ranks.size() && out.size() < kLongestMessage / 2; ++i)
    put_counts(out, notice.ranks[i]);
}

void put(ByteWriter& out, const Status& status) {
  put_counts(out, status.epoch, status.rank, status.serial, status.entered);
  out.put(status.is_waiting);
}

void put(ByteWriter& out, const Wait& wait) {
  put_counts(out, wait.epoch, wait.rank, wait.serial, wait.peer, wait.collectives);
  put_reason(out, wait.title);
  for (const auto& [peer, count] : wait.transfers) put_counts(out, peer, count);
}

void put(ByteWriter& out, const Address& address) {
  put_counts(out, address.epoch, address.rank);
  out.append(address.bytes);
}

class Reader : public ByteReader {
 public:
  Reader(ByteView bytes, int world_size) : ByteReader(bytes), world_size_(world_size) {}

  int rank() {
    const std::uint64_t number = get_count();
    if (std::cmp_greater_equal(number, world_size_)) throw_corrupt("a control message names a rank outside the world");
    return static_cast<int>(number);
  }
  std::string text() { return std::string(get_text()); }

  Verdict verdict() {
    Verdict verdict{get_count(), get_count(), {rank()}};
    while (left() != 0) {
      const int previous = verdict.members.back();
      if (verdict.members.emplace_back(rank()) <= previous) throw_corrupt("a view's members are out of order");
    }
    return verdict;
  }

  Beats beats() {
    Beats beats;
    for (int id = 0; id < world_size_; ++id) beats.counts.push_back(get_count());
    return beats;
  }

  Notice notice() {
    Notice notice{get_count(), get_count(), get_enum(Errc::bootstrap), {}, text()};
    if (notice.code <= Errc::overflow) throw_corrupt("a control message reports a recoverable error");
    while (left() != 0) notice.ranks.push_back(rank());
    return notice;
  }

  Wait wait() {
    Wait wait{get_count(), rank(), get_count(), rank(), get_count(), text(), {}};
    while (left() != 0) wait.transfers.insert({rank(), get_count()});
    return wait;
  }

  Address address() {
    Address address{get_count(), rank(), {}};
    address.bytes.assign(rest().begin(), rest().end());
    return address;
  }

 private:
  int world_size_;
};

}  // namespace

// The kind on the envelope is the position in Message.
void write_message(const Message& message, ByteWriter& out) {
  ByteWriter body;
  std::visit([&body](const auto& each) { put(body, each); }, message);
  rendezvous::write_envelope({static_cast<std::uint16_t>(message.index()), body.view()}, out);
}

std::optional<Message> take_message(ByteView& bytes, int world_size) {
  const auto envelope = rendezvous::take_envelope(bytes, kLongestMessage);
  if (!envelope) return std::nullopt;
  Reader in(envelope->body, world_size);
  // clang-format off
  switch (envelope->kind) {
    case 0: return Hello{in.get<Secret>(), in.rank()};
    case 1: return Welcome{};
    case 2: return Farewell{};
    case 3: return Unlink{};
    case 4: return Retirement{in.get_count()};
    case 5: return Loss{in.rank(), in.get_enum(Loss::Kind::died), in.get_enum(true), in.text()};
    case 6: return Roll{in.get_count(), in.get_count(), in.rank() + 1, in.get_count()};
    case 7: return in.verdict();
    case 8: return in.beats();
    case 9: return in.notice();
    case 10: return Query{in.get_count()};
    case 11: return Status{in.get_count(), in.rank(), in.get_count(), in.get_count(), in.get_enum(true)};
    case 12: return Withdrawal{in.get_count(), in.get_count()};
    case 13: return in.wait();
    case 14: return in.address();
    default: throw_corrupt("a control message is of no known kind");
  }
  // clang-format on
}

}  // namespace dictcomm::detail::control
