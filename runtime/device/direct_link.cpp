#include "runtime/device/direct_link.hpp"

#include <sched.h>

#include <algorithm>

#include "transports/quarantine.hpp"

namespace dictcomm::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kFirstWindow = 20ms;
constexpr auto kLongestWindow = 500ms;
constexpr std::size_t kSlowestBytesPerMs = 50'000;

enum class State : std::uint8_t { done, waiting, gave_up };

}  // namespace

DirectLink::DirectLink(Exchange& exchange, Gpu* gpu) : exchange_(exchange), gpu_(gpu) {
  std::optional<DeviceScope> scope;
  if (gpu != nullptr) {
    scope.emplace(gpu->api());
    transport_ = platform().direct_transport(exchange.world().ucx_options());
  }
  std::vector<Bytes> addresses;
  for (const ByteView address : exchange.share(transport_ ? transport_->address() : Bytes())) {
    capable_.push_back(!address.empty());
    addresses.emplace_back(address.begin(), address.end());
  }
  if (transport_) transport_->set_peers(exchange.rank(), std::move(addresses));
}

DirectLink::~DirectLink() {
  if (!transport_) return;
  try {
    const DeviceScope scope(gpu_->api());
    if (in_flight_) transport_->abandon();
    for (Memory& source : sources_) keep_forever(std::move(source));
    transport_.reset();
  } catch (const Error&) {
    keep_forever(std::move(transport_));  // UCX cannot be closed once the device has failed
  }
}

DirectLink::Outcome DirectLink::transfer(DeviceMessages sends, DeviceMessages receives,
                                         const std::function<void()>& arrived,
                                         const std::function<void(ByteWriter&)>& report) {
  std::optional<DeviceScope> scope;
  if (transport_) scope.emplace(gpu_->api());
  in_flight_ = true;
  std::size_t bytes = 0;
  for (const DeviceMessage& message : receives) {
    transport_->receive(message.peer, message.bytes, message.owner);
    bytes += message.bytes.size();
    exchange_.totals().bytes_received += message.bytes.size();
  }
  for (const DeviceMessage& message : sends) {
    sources_.push_back(message.owner);
    transport_->send(message.peer, std::array{ByteView(message.bytes)});
    bytes += message.bytes.size();
    exchange_.totals().bytes_sent += message.bytes.size();
    ++exchange_.totals().messages_sent;
  }

  // Patience is spent only between exchanges over the host path. A peer that is stopped or dead holds those up
  // instead, and is reported as what it is, and not as a broken link.
  auto patience = exchange_.world().settings.device_timeout + std::chrono::milliseconds(bytes / kSlowestBytesPerMs);
  bool done = false;
  for (auto window = kFirstWindow;; window = std::min(2 * window, kLongestWindow)) {
    if (done) {
      progress_for(1ms);  // UCX may still owe a peer an answer
    } else if (progress_for(window)) {
      done = true;
      arrived();
    }
    patience -= window;
    ByteWriter mine;
    mine.put(done ? State::done : patience > 0ms ? State::waiting : State::gave_up);
    report(mine);

    Outcome outcome{{}, {}, exchange_.share(mine.view())};
    bool all_done = true;
    for (int rank = 0; rank < exchange_.size(); ++rank) {
      ByteReader reader(outcome.reports[rank]);
      const State state = reader.get_enum(State::gave_up);
      outcome.reports[rank] = reader.rest();
      all_done &= state == State::done;
      if (state == State::gave_up) outcome.stuck.push_back(rank);
    }
    if (all_done) {
      in_flight_ = false;
      sources_.clear();
    }
    if (!done) outcome.awaited = transport_->awaited();
    if (all_done || !outcome.stuck.empty()) return outcome;
  }
}

bool DirectLink::progress_for(std::chrono::milliseconds window) {
  const auto start = std::chrono::steady_clock::now();
  while (transport_) {
    const Transport::Progress progress = transport_->progress();
    if (progress == Transport::Progress::done) break;
    if (std::chrono::steady_clock::now() - start >= window) return false;
    if (progress == Transport::Progress::moving) continue;
    window == kFirstWindow ? static_cast<void>(sched_yield()) : transport_->sleep(1ms);
  }
  return true;
}

}  // namespace dictcomm::detail
