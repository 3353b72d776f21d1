// All that a rank reads from its peer in the course of one call: the offers of a gather, the outlines of agree(), the
// call that a joined rank follows, votes, and the texts of errors.
// An input is a byte of options, and then a block for each message of the peer's.
#include <deque>

#include "runtime/collectives/broadcast_in_place.hpp"
#include "runtime/collectives/reduce/all_reduce.hpp"
#include "runtime/collectives/schema.hpp"
#include "tests/fuzz/targets.hpp"

namespace dictcomm::fuzz {
namespace {

using detail::CallKind;

/// Plays back a peer's messages. With none to play, it echoes this rank's own, and records those.
class Peer final : public detail::Transport {
 public:
  std::optional<ByteReader> script;
  ByteWriter recording;

  void send(int /*peer*/, std::span<const ByteView> parts) override {
    Bytes& message = sent_.emplace_back();
    for (const ByteView part : parts) message.insert(message.end(), part.begin(), part.end());
  }
  void receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> /*owner*/) override {
    ByteView view;
    fetch(peer, into.size(), view);
    std::ranges::copy(view, into.begin());
  }
  void fetch(int /*peer*/, std::size_t size, ByteView& view) override {
    Bytes& message = next(false);
    message.resize(size);
    view = message;
  }
  void send_eager(int peer, ByteView message) override {
    send(peer, {&message, 1});
    signature_ = copy_of(message.first(message.size() >= 16 ? 8 : 0));
  }
  void fetch_eager(int /*peer*/, ByteView& view) override { view = next(true); }

  std::unique_ptr<Transport> branch() override { return nullptr; }
  Bytes address() const override { return {}; }
  void set_peers(int /*rank*/, std::vector<Bytes> /*addresses*/) override {}
  std::size_t best_fetch_bytes() const override { return 256; }
  void release() override { fetched_.clear(); }
  Progress progress() override { return Progress::done; }
  void sleep(std::chrono::milliseconds /*limit*/, int /*also*/) override {}
  std::vector<int> awaited() const override { return {}; }
  std::vector<int> lost() const override { return {}; }
  void abandon() noexcept override {}
  std::string path(int /*peer*/) const override { return ""; }
  Mapping map(std::size_t /*size*/) override { return {}; }
  std::byte* attach(int /*peer*/, ByteView /*key*/) override { return nullptr; }

 private:
  /// An eager message is stored as its difference from this rank's signature, which no fuzzer could guess.
  Bytes& next(bool is_note) {
    const auto toggle = [&](Bytes message) {
      for (std::size_t i = 0; is_note && i < std::min(signature_.size(), message.size()); ++i)
        message[i] ^= signature_[i];
      return message;
    };
    if (script) return fetched_.emplace_back(toggle(copy_of(script->get_block())));
    Bytes& echo = fetched_.emplace_back(std::move(sent_.at(echoed_++)));
    recording.put_block(toggle(echo));
    return echo;
  }

  std::deque<Bytes> sent_;
  std::size_t echoed_ = 0;
  std::deque<Bytes> fetched_;
  Bytes signature_;
};

// In the first byte, above the kind of call.
constexpr unsigned kSecondRank = 16;
constexpr unsigned kNothingRides = 32;
constexpr unsigned kAlongTheTree = 64;
constexpr unsigned kRefuses = 128;

void make_call(detail::Group& group, CallKind kind, bool refuses) {
  ByteWriter message;
  detail::Devices devices(group);
  detail::Exchange exchange(devices);
  detail::Call call(group, message, {kind, "label"}, {}, refuses ? "no batch" : "", CallSite::here());
  const Tensor tied = Tensor::from(std::vector<float>(40, 1));
  Dict dict{{"a", tied}, {"b", tied}, {7, Dict{{"n", 1}, {"l", List{0.5, Tensor::from({1, 2})}}}}};
  const ReduceOptions options{.rules = {{"stray", Op::max}}};
  Reduced result;
  if (kind == CallKind::join) kind = call.follow().kind;
  if (kind == CallKind::all_reduce || kind == CallKind::all_reduce_in_place) {
    detail::Reducer(group, devices)
        .run(call, dict, options, kind == CallKind::all_reduce ? result.values : dict, result);
  } else if (kind == CallKind::broadcast_in_place) {
    detail::broadcast_in_place(call, exchange, devices, dict, {});
  } else if (kind == CallKind::agree) {
    const Schema schema = detail::agree(call, dict);
    for (const Path& path : schema.keys()) schema.type(path);
  } else if (kind == CallKind::gather_each) {
    exchange.run_in_turns(
        call, dict, [](int /*sender*/, const Dict& /*part*/) {}, {}, detail::Content::values);
  } else if (kind <= CallKind::broadcast || detail::Pattern(call).is_personal()) {
    exchange.run(call, std::vector(detail::Pattern(call).parts(), dict), {});
  } else {
    call.vote([] {});
  }
}

Bytes play(unsigned choice, std::optional<ByteReader> script) {
  auto transport = std::make_unique<Peer>();
  Peer& peer = *transport;
  detail::World world;
  world.size = 2;
  world.rank = (choice & kSecondRank) != 0 ? 1 : 0;
  world.hosts = {0, 1};
  world.name = detail::RankNames(std::vector<std::string>{"one", "other"});
  world.warn = [](std::string_view /*warning*/) {};
  world.settings.own_max_bytes = world.settings.shared.max_bytes = 1 << 16;
  world.settings.own_max_entries = world.settings.shared.max_entries = 1 << 10;
  world.settings.shared.chunk_bytes = 256;
  if ((choice & kNothingRides) != 0) world.settings.shared.eager_bytes = 0;
  if ((choice & kAlongTheTree) != 0) world.settings.shared.direct_ranks = 1;
  detail::Group group({std::move(world), std::move(transport)});
  peer.recording.clear();
  peer.script = script;
  try {
    make_call(group, static_cast<CallKind>((choice & 15) % (static_cast<int>(CallKind::join) + 1)),
              (choice & kRefuses) != 0);
  } catch (const Error& error) {
    if (!error.recoverable()) throw;
  }
  return seed(choice, peer.recording.view());
}

void run(ByteView input) {
  ByteReader reader(input);
  const auto choice = reader.get<std::uint8_t>();
  play(choice, reader);
}

std::vector<Bytes> seeds() {
  std::vector<Bytes> all;
  for (const CallKind kind :
       {CallKind::all_gather, CallKind::all_to_all, CallKind::agree, CallKind::all_reduce, CallKind::join}) {
    for (const unsigned way : {0U, kAlongTheTree | kSecondRank, kRefuses})
      all.push_back(play(static_cast<unsigned>(kind) | way, std::nullopt));
  }
  all.push_back(play(static_cast<unsigned>(CallKind::all_reduce_in_place), std::nullopt));
  all.push_back(play(static_cast<unsigned>(CallKind::all_gather) | kNothingRides, std::nullopt));
  return all;
}

}  // namespace

const Target calls{run, seeds};

}  // namespace dictcomm::fuzz
