#include <fmt/format.h>

#include <algorithm>

#include "transports/bootstrap/rendezvous.hpp"

namespace dictcomm::detail::rendezvous {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// The hub speaks at the deadline, to say who is missing. Its message needs time to get here.
constexpr milliseconds kVerdictDelay{500};

// A port that stays silent for this long may be torch's, so the next is called as well.
constexpr milliseconds kPromptAnswer{100};
// A name may still lead to the host of an earlier rank 0.
constexpr milliseconds kLookUpPeriod{2000};

/// One of the ports where rank 0 may be. A call that has said hello is never given up: the hub may have admitted it.
struct Line {
  std::uint16_t port;
  Socket call{};
  std::string called{};
  std::size_t next_address = 0;
};

class Spoke final : public Bootstrap {
 public:
  explicit Spoke(Meeting meeting) : meeting_(std::move(meeting)) {
    for (const std::uint16_t port : meeting_.ports()) lines_.push_back({port});
    while (!try_to_join()) {
      if (!pause()) fail("could not be reached within the connect timeout" + dialler_.tried());
      meeting_.warn_if_due(
          [this] { return fmt::format("rank {} has not reached rank 0 yet{}", rank(), dialler_.tried()); });
    }
    lines_.clear();
    receive_parts(0);
  }

  int rank() const override { return meeting_.rank; }
  int size() const override { return meeting_.size; }
  std::optional<SocketAddress> local_address() const override { return link_.local_address(); }

  std::vector<Bytes> all_gather(std::span<const std::byte> mine) override {
    // If this fails, the hub's last message says why.
    link_.send(encode_message(Parts{{Bytes(mine.begin(), mine.end())}}), meeting_.deadline);
    return receive_parts(static_cast<std::size_t>(size()));
  }

 private:
  bool try_to_join() {
    for (auto line = lines_.begin(); line != lines_.end();) {
      if (!line->call && (!has_paused_ || Clock::now() < meeting_.deadline)) call(*line);
      if (line->call && hear(*line)) return true;
      line = is_foreign(line->call.inbox()) ? lines_.erase(line) : line + 1;
    }
    return false;
  }

  // False once time has run out.
  bool pause() {
    has_paused_ = true;
    std::vector<pollfd> calls;
    for (const Line& line : lines_) {
      if (line.call) calls.push_back(line.call.interest());
    }
    return dialler_.pause(meeting_.deadline + (calls.empty() ? milliseconds(0) : kVerdictDelay), calls);
  }

  void look_up() {
    if (!addresses_.empty() && Clock::now() < looked_up_ + kLookUpPeriod) return;
    try {
      addresses_ = resolve(meeting_.point);
    } catch (const Error& error) {  // a scheduler may publish the name only once rank 0 runs
      dialler_.failed(meeting_.point.text(), error.what());
    }
    looked_up_ = Clock::now();
  }

  // Says hello at the first address that takes the call, starting after the one that did last time.
  void call(Line& line) {
    look_up();
    for (std::size_t tried = 0; tried < addresses_.size() && !line.call; ++tried) {
      const SocketAddress address = addresses_[line.next_address++ % addresses_.size()].at_port(line.port);
      line.called = address.text();
      line.call = dialler_.dial(address, meeting_.deadline);
    }
    if (!line.call) return;
    if (line.call.peer_is_another_user()) {
      fail("is a process of another user; set DICTCOMM_RENDEZVOUS to another name");
    }
    dialler_.failed(line.called, "connected, but got no answer");
    const auto left = std::chrono::ceil<milliseconds>(meeting_.deadline - Clock::now());
    const auto patience = static_cast<std::uint64_t>(std::max(left, milliseconds(0)).count());
    const Hello hello{rank(), size(), patience, meeting_.token, meeting_.spare_for(line.port)};
    line.call.send(encode_message(hello), meeting_.deadline);
    line.call.wait(Clock::now() + kPromptAnswer);
  }

  // Whether this rank has been admitted. It does not wait.
  bool hear(Line& line) {
    const bool is_open = line.call.exchange();
    if (is_foreign(line.call.inbox()) && lines_.size() > 1) {
      dialler_.failed(line.called, "another program answered");
      return false;
    }
    const std::optional<Message> answer = line.call.take(std::bind_front(&Spoke::understand, this));
    if (!answer) {
      if (!is_open) line.call = {};
      return false;
    }
    if (const auto* refusal = std::get_if<Failure>(&*answer)) {
      throw Error(Errc::bootstrap,
                  fmt::format("rank 0 at {} refused this process (rank {} of {}) because {}", meeting_.point.text(),
                              rank(), size(), refusal->text),
                  {rank()});
    }
    if (!std::holds_alternative<Admitted>(*answer)) fail("sent a message out of turn");
    link_ = std::move(line.call);
    return true;
  }

  std::optional<Message> understand(ByteView& bytes) const {
    try {
      return take_message(bytes);
    } catch (const Error& error) {
      fail(fmt::format("cannot be understood: {}", error.what()));
    }
  }

  std::vector<Bytes> receive_parts(std::size_t count) {
    const auto deadline = std::max(meeting_.deadline, Clock::now()) + kVerdictDelay;
    std::optional<Message> message = link_.await(std::bind_front(&Spoke::understand, this), deadline);
    if (!message) {
      fail(Clock::now() < meeting_.deadline ? "left during start-up" : "fell silent until the connect timeout");
    }
    if (const auto* failure = std::get_if<Failure>(&*message)) {
      throw Error(Errc::bootstrap, failure->text, failure->ranks);
    }
    Parts* sent = std::get_if<Parts>(&*message);
    if (sent == nullptr || sent->parts.size() != count) fail("sent a message out of turn");
    return std::move(sent->parts);
  }

  [[noreturn]] void fail(const std::string& what_it_did) const {
    throw Error(Errc::bootstrap, fmt::format("rank 0 at {} {}", meeting_.point.text(), what_it_did), {0});
  }

  Meeting meeting_;
  std::vector<SocketAddress> addresses_;
  Clock::time_point looked_up_{};
  std::vector<Line> lines_;
  bool has_paused_ = false;
  Dialler dialler_;
  Socket link_;
};

}  // namespace

std::unique_ptr<Bootstrap> attend(const Meeting& meeting) { return std::make_unique<Spoke>(meeting); }

}  // namespace dictcomm::detail::rendezvous
