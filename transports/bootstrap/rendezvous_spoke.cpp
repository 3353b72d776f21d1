// The side of the other ranks: they call rank 0, move to their parents, and pass messages up and down.
#include <fmt/format.h>

#include <algorithm>

#include "transports/bootstrap/rendezvous_node.hpp"
#include "transports/bootstrap/seating.hpp"
#include "transports/bootstrap/table.hpp"

namespace dictcomm::detail::rendezvous {
namespace {

using std::chrono::milliseconds;

// The hub speaks at the deadline, to say who is missing. Its message needs time to get here.
constexpr milliseconds kVerdictDelay{500};
constexpr milliseconds kDelayPerLink{200};
constexpr const char* kFellSilent = "fell silent until the connect timeout";

// A port that stays silent for this long may be torch's, so the next is called as well.
constexpr milliseconds kPromptAnswer{100};
// A name may still lead to the host of an earlier rank 0.
constexpr milliseconds kLookUpPeriod{2000};

// A parent was listening before rank 0 gave out its addresses, so ones that stay dead for this long lead nowhere.
constexpr milliseconds kLongestSearch{10'000};

/// One of the ports where rank 0 may be. A call that has said hello is never given up: the hub may have admitted it.
struct Line {
  std::uint16_t port;
  Socket call{};
  std::string called{};
  std::size_t next_address = 0;
};

std::string token_of(const Secret& secret) { return std::string(text_of(std::as_bytes(std::span(secret)))); }

class Spoke final : public Node {
 public:
  explicit Spoke(const Meeting& meeting) : Node(meeting, "") {
    for (const std::uint16_t port : meeting_.ports()) lines_.push_back({port});
    while (!try_to_join()) {
      if (!pause()) blame_parent("could not be reached within the connect timeout" + dialler_.tried());
      meeting_.warn_if_due(
          [this] { return fmt::format("rank {} has not reached rank 0 yet{}", rank(), dialler_.tried()); });
    }
    lines_.clear();
    local_address_ = link_.local_address();
    if (admitted_.parent != 0) move_to_parent();
    pass_on();
    listener_.reset();
    turn_strangers_away();
  }

  std::optional<SocketAddress> local_address() const override { return local_address_; }

  std::vector<Bytes> all_gather(std::span<const std::byte> mine) override {
    send_up(Part{rank(), Bytes(mine.begin(), mine.end())});
    const Bytes table = pass_on();
    try {
      return unpack_table(table, size());
    } catch (const Error& error) {
      blame_parent(fmt::format("cannot be understood: {}", error.what()));
    }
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
      blame_parent("is a process of another user; set DICTCOMM_RENDEZVOUS to another name");
    }
    dialler_.failed(line.called, "connected, but got no answer");
    const auto left = std::chrono::ceil<milliseconds>(meeting_.deadline - Clock::now());
    const auto patience = static_cast<std::uint64_t>(std::max(left, milliseconds(0)).count());
    const Hello hello{rank(),
                      size(),
                      patience,
                      meeting_.token,
                      meeting_.spare_for(line.port),
                      Meeting::own_host(),
                      contact(line.call.local_address())};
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
    if (!std::holds_alternative<Admitted>(*answer)) blame_parent("sent a message out of turn");
    admitted_ = std::get<Admitted>(*answer);
    link_ = std::move(line.call);
    return true;
  }

  std::optional<Message> understand(ByteView& bytes) {
    try {
      return take_message(bytes);
    } catch (const Error& error) {
      blame_parent(fmt::format("cannot be understood: {}", error.what()));
    }
  }

  /// Where this rank takes children, if the world is large enough for it to have any. `own` reaches rank 0.
  Bytes contact(const SocketAddress& own) {
    if (size() <= kMostChildren + 1) return {};
    if (!listener_) token_ = token_of(listener_.emplace(own.family() == AF_UNIX || own.is_loopback()).secret());
    Contact mine = listener_->contact(own);
    mine.addresses.resize(std::min(mine.addresses.size(), kMostAddresses));
    return write_contact(mine);
  }

  /// Until this rank has been admitted there, the hub's line stays open for what may go wrong.
  void move_to_parent() {
    const Contact parent = read_contact(admitted_.contact);
    const Clock::time_point give_up_at = std::min(meeting_.deadline, Clock::now() + kLongestSearch);
    Dialler dialler;
    do {
      for (const SocketAddress& address : parent.addresses) {
        Socket call = dialler.dial(address, meeting_.deadline);
        if (!call) continue;
        dialler.failed(address.text(), "it did not answer as that rank");
        if (!greet_parent(call, parent.secret)) continue;
        send_up(Admitted{});
        link_ = std::move(call);
        parent_ = admitted_.parent;
        return;
      }
      hear_hub();
    } while (dialler.pause(give_up_at));
    fail({admitted_.parent}, fmt::format("cannot be reached from rank {}{}", rank(), dialler.tried()));
  }

  /// The parent answers once it has been admitted itself, so this waits for as long as the hub does.
  bool greet_parent(Socket& call, const Secret& secret) {
    if (call.peer_is_another_user()) return false;
    call.send(encode_message(Hello{rank(), size(), 0, token_of(secret)}), meeting_.deadline);
    for (bool is_open = true; is_open;) {
      Watch watch;
      watch.add(call);
      watch.add(link_);
      if (!watch.wait(meeting_.deadline + kVerdictDelay)) blame_parent(kFellSilent);
      hear_hub();
      is_open = call.exchange();
      try {
        const std::optional<Message> answer = call.take(take_greeting);
        const Admitted* const admitted = answer ? std::get_if<Admitted>(&*answer) : nullptr;
        if (admitted != nullptr) depth_ = admitted->depth;
        if (answer) return admitted != nullptr;
      } catch (const Error&) {
        return false;  // the address is some other host's too
      }
    }
    return false;
  }

  void hear_hub() {
    const bool is_open = link_.exchange();
    if (take_from_parent()) blame_parent("sent a message out of turn");
    if (!is_open) blame_parent("left during start-up");
  }

  std::optional<Message> take_from_parent() {
    std::optional<Message> message = link_.take(std::bind_front(&Spoke::understand, this));
    if (const auto* failure = message ? std::get_if<Failure>(&*message) : nullptr) fail(*failure);
    return message;
  }

  /// If this fails, the parent's last message says why.
  void send_up(const Message& message) { link_.send(encode_message(message), meeting_.deadline); }

  /// Passes the children's parts up until one comes down. Passes that on too, and gives it.
  Bytes pass_on() {
    auto deadline = std::max(meeting_.deadline, Clock::now()) + kVerdictDelay;
    for (bool is_open = true, has_asked = false;;) {
      if (std::optional<Message> message = take_from_parent()) {
        if (!std::holds_alternative<Part>(*message)) blame_parent("sent a message out of turn");
        send_to_children(*message);
        return std::move(std::get<Part>(*message).bytes);
      }
      if (!is_open) blame_parent(Clock::now() < meeting_.deadline ? "left during start-up" : kFellSilent);
      const bool is_child_out_of_time = pass_up();
      if (Clock::now() >= deadline || (is_child_out_of_time && !has_asked)) {
        if (parent_ == 0 || std::exchange(has_asked, true)) blame_parent(kFellSilent);
        // The silent rank may be further up, and those nearer to it speak first.
        link_.send(encode_message(TimeUp{}), Clock::now());
        deadline = Clock::now() + depth_ * kDelayPerLink;
      }
      Watch watch;
      watch.add(link_);
      serve(listener_ ? listener_->sockets() : std::span<const Socket>(), watch, deadline);
      is_open = !watch.is_ready(link_) || link_.exchange();
    }
  }

  /// Tells whether a child's time is up.
  bool pass_up() {
    bool is_time_up = false;
    for (auto& [child, link] : children_) {
      while (const std::optional<Message> message = take_from(child, link)) {
        is_time_up |= std::holds_alternative<TimeUp>(*message);
        if (!std::holds_alternative<TimeUp>(*message)) send_up(*message);
      }
    }
    return is_time_up;
  }

  void admit(const Hello& hello, Socket& link) override {
    link.send(encode_message(Admitted{.depth = depth_ + 1}), Clock::now());
    children_[hello.rank] = std::move(link);
  }

  std::vector<Socket> close() override {
    listener_.reset();
    std::vector<Socket> links(1);
    links[0] = std::move(link_);
    return links;
  }

  [[noreturn]] void blame_parent(const std::string& what_it_did) {
    fail({parent_}, parent_ == 0 ? fmt::format("at {} {}", meeting_.point.text(), what_it_did) : what_it_did);
  }

  std::vector<SocketAddress> addresses_;
  Clock::time_point looked_up_{};
  std::vector<Line> lines_;
  bool has_paused_ = false;
  Dialler dialler_;
  std::optional<Listener> listener_;
  Admitted admitted_;
  int parent_ = 0;  // the other end of the link
  int depth_ = 1;
  Socket link_;
  std::optional<SocketAddress> local_address_;
};

}  // namespace

std::unique_ptr<Bootstrap> attend(const Meeting& meeting) { return std::make_unique<Spoke>(meeting); }

}  // namespace dictcomm::detail::rendezvous
