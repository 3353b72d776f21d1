#include "transports/ucx/ucx_transport.hpp"

#include <algorithm>
#include <cstring>
#include <deque>

#include "base/quarantine.hpp"
#include "base/scratch.hpp"
#include "transports/ucx/exit_gate.hpp"
#include "transports/ucx/worker.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kLargestMessage = std::size_t{256} << 20;  // UCX's protocols are not all safe above 1 GiB
constexpr std::size_t kShortEager = std::size_t{16} << 10;

// A tag is the sender's rank, these bits, and the receiver's branch of its worker. An eager message too long for the
// receive that awaits it goes as its length, marked kLengthBit, and then as a body.
constexpr ucp_tag_t kEagerBit = ucp_tag_t{1} << 32;
constexpr ucp_tag_t kLengthBit = ucp_tag_t{1} << 33;
constexpr ucp_tag_t kBodyBit = ucp_tag_t{1} << 34;
constexpr int kBranchShift = 35;

struct Traffic;

/// One UCX request. One that fails is never done, which leaves its peer among the lost.
struct Operation {
  Traffic* traffic;
  int peer;
  ByteView* message = nullptr;      // gets the size of an eager one
  void* receive = nullptr;          // while it can be cancelled
  const std::byte* loan = nullptr;  // see loan_type()
  bool done = false;
  bool failed = false;

  void finish(ucs_status_t status);
};

/// All that UCX may touch while operations are pending. Once abandoned with some that cannot be cancelled, it stays for
/// good, unless it is reclaimed.
struct Traffic {
  Scratch scratch;
  std::vector<std::shared_ptr<const void>> owners;
  std::deque<Operation> operations;
  std::vector<const Operation*> long_eager;  // whose bodies are yet to be fetched
  std::size_t pending = 0;
};

void Operation::finish(ucs_status_t status) {
  receive = nullptr;
  done = status == UCS_OK;
  failed = !done;
  if (done) --traffic->pending;
}

void on_sent(void* request, ucs_status_t status, void* operation) {
  static_cast<Operation*>(operation)->finish(status);
  ucp_request_free(request);
}

void on_received(void* request, ucs_status_t status, const ucp_tag_recv_info_t* info, void* context) {
  auto& operation = *static_cast<Operation*>(context);
  if (status == UCS_OK && operation.message != nullptr) {
    *operation.message = operation.message->first(info->length);
    if ((info->sender_tag & kLengthBit) != 0) operation.traffic->long_eager.push_back(&operation);
  }
  operation.finish(status);
  ucp_request_free(request);
}

/// UCX cannot cancel a send, and only closing the endpoint stops it from reading the caller's memory. Where other
/// groups need that endpoint, UCX is given this datatype instead: it copies from an Operation's `loan`, which can be
/// ended.
ucp_datatype_t loan_type() {
  struct Loan {
    const Operation* operation;
    std::size_t size;
  };
  static const ucp_datatype_t kType = [] {
    ucp_generic_dt_ops_t steps{};
    steps.start_pack = [](void* /*context*/, const void* operation, std::size_t size) -> void* {
      return new Loan{static_cast<const Operation*>(operation), size};
    };
    steps.packed_size = [](void* loan) { return static_cast<Loan*>(loan)->size; };
    steps.pack = [](void* loan, std::size_t offset, void* into, std::size_t room) {
      const auto [operation, size] = *static_cast<Loan*>(loan);
      const std::size_t step = std::min(room, size - offset);
      operation->loan != nullptr ? std::memcpy(into, operation->loan + offset, step) : std::memset(into, 0, step);
      return step;
    };
    steps.finish = [](void* loan) { delete static_cast<Loan*>(loan); };
    ucp_datatype_t type = 0;
    if (ucp_dt_create_generic(&steps, nullptr, &type) != UCS_OK) throw std::bad_alloc();
    return type;
  }();
  return kType;
}

/// Late in an exit() on another thread, its operations stand still, as they would with a silent peer.
class UcxTransport final : public Transport {
 public:
  explicit UcxTransport(std::shared_ptr<Worker> worker, ucp_mem_h cuda_memory = nullptr, std::uint32_t branch = 0)
      : worker_(std::move(worker)), cuda_memory_(cuda_memory), branch_(branch), has_branched_(branch != 0) {}
  UcxTransport(const UcxTransport&) = delete;
  UcxTransport& operator=(const UcxTransport&) = delete;
  ~UcxTransport() override {
    close(false);
    if (is_within_reach_) keep_forever(traffic_);
  }

  std::unique_ptr<Transport> branch() override {
    has_branched_ = true;
    const Worker::Lock lock = hold();
    return std::make_unique<UcxTransport>(worker_, nullptr, worker_->new_branch());
  }

  Bytes address() const override {
    if (branch_ != 0) {
      const Route mine{worker_->rank(), branch_};
      const ByteView bytes = std::as_bytes(std::span(&mine, 1));
      return {bytes.begin(), bytes.end()};
    }
    const UcxPass pass;
    pass.require();
    return worker_->address();
  }

  void set_peers(int rank, std::vector<Bytes> addresses) override {
    rank_ = static_cast<ucp_tag_t>(rank);
    for (int peer = 0; peer < std::ssize(addresses); ++peer)
      routes_.push_back(branch_ != 0 ? ByteReader(addresses[peer]).get<Route>() : Route{peer, 0});
    if (branch_ == 0) worker_->set_peers(rank, std::move(addresses));
  }

  void send(int peer, std::span<const ByteView> parts) override {
    const Worker::Lock lock = hold();
    // UCX's own gather lists would lose its zero-copy protocols.
    parts.size() == 1 ? post_sends(peer, 0, parts[0], is_shared()) : post_sends(peer, 0, packed(parts));
  }

  void receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> owner) override {
    const Worker::Lock lock = hold();
    traffic_->owners.push_back(std::move(owner));
    post_receives(peer, 0, into);
  }

  void fetch(int peer, std::size_t size, ByteView& view) override {
    const Worker::Lock lock = hold();
    post_fetch(peer, 0, size, view);
  }

  void send_eager(int peer, ByteView message) override {
    const Worker::Lock lock = hold();
    // From a copy, since a late peer may still read it after this rank has given up.
    if (message.size() <= kShortEager) return post_sends(peer, kEagerBit, packed({&message, 1}));
    const std::uint64_t length = message.size();
    const ByteView length_bytes = std::as_bytes(std::span(&length, 1));
    post_sends(peer, kEagerBit | kLengthBit, packed({&length_bytes, 1}));
    post_sends(peer, kBodyBit, packed({&message, 1}));
  }

  void fetch_eager(int peer, ByteView& view) override {
    const Worker::Lock lock = hold();
    std::byte* into = traffic_->scratch.take(kShortEager);
    view = {into, kShortEager};
    post_receive(peer, kEagerBit, {into, kShortEager}, &view);
  }

  void release() override { traffic_->scratch.release(); }

  Progress progress() override {
    const Worker::Lock lock = hold();
    Traffic& traffic = *traffic_;
    if (traffic.pending != 0 || is_flushing_) serve();
    const bool moved = std::exchange(moves_seen_, worker_->moves()) != worker_->moves();
    while (!traffic.long_eager.empty()) {
      const Operation* length = traffic.long_eager.back();
      traffic.long_eager.pop_back();
      post_fetch(length->peer, kBodyBit, ByteReader(*length->message).get<std::uint64_t>(), *length->message);
    }
    is_flushing_ = traffic.pending == 0 && !flush();
    if (traffic.pending != 0 || is_flushing_) return moved ? Progress::moving : Progress::idle;
    traffic.operations.clear();
    traffic.owners.clear();
    worker_->settle();
    return Progress::done;
  }

  bool serve() override {
    const Worker::Lock lock = hold();
    const UcxPass pass;
    return pass && worker_->progress();
  }

  void sleep(std::chrono::milliseconds limit, int also) override {
    Worker::Lock lock = hold();
    // Another thread may have done this one's work.
    if (std::exchange(moves_seen_, worker_->moves()) != worker_->moves()) return;
    if (is_flushing_ && is_shared()) limit = std::min(limit, std::chrono::milliseconds(1));  // its end is no move
    if (const UcxPass pass; pass) worker_->sleep(limit, also, std::move(lock));
  }

  std::vector<int> awaited() const override {
    return peers_where([this](const Operation& operation) { return is_flushing_ || !operation.done; });
  }

  std::vector<int> lost() const override {
    return peers_where([this](const Operation& operation) {
      return !operation.done && (operation.failed || worker_->is_lost(routes_[operation.peer].peer));
    });
  }

  void abandon() noexcept override { close(true); }
  // A worker that has branches, here or on a peer, may go on with what was begun.
  void reclaim() noexcept override { is_within_reach_ &= has_branched_; }

  std::string path(int peer) const override {
    const Worker::Lock lock = hold();
    const UcxPass pass;
    return pass && worker_ ? worker_->transports(routes_[peer].peer) : "";
  }

  std::size_t best_fetch_bytes() const override { return kLargestMessage; }

  Mapping map(std::size_t size) override {
    const Worker::Lock lock = hold();
    const UcxPass pass;
    return pass ? worker_->map(size, holdings_) : Mapping{};
  }

  std::byte* attach(int peer, ByteView key) override {
    const Worker::Lock lock = hold();
    const UcxPass pass;
    return pass ? worker_->attach(routes_[peer].peer, key, holdings_) : nullptr;
  }

 private:
  /// The way to a peer's transport.
  struct Route {
    int peer;  // as the worker counts ranks
    std::uint32_t branch;
  };

  /// A communicator that has never been split pays for no lock.
  Worker::Lock hold() const { return has_branched_ && worker_ ? Worker::Lock(worker_->mutex()) : Worker::Lock(); }
  /// Once false, this stays so until this transport branches.
  bool is_shared() const { return worker_.use_count() > 1; }

  void close(bool at_once) noexcept {
    if (!worker_) return;
    const UcxPass pass;
    if (const Worker::Lock lock = hold(); pass) {
      for (Operation& operation : traffic_->operations) {
        operation.message = nullptr;
        operation.loan = nullptr;
        if (!operation.done) worker_->give_up_on(routes_[operation.peer].peer);
        if (operation.receive != nullptr) ucp_request_cancel(worker_->handle(), operation.receive);
        is_within_reach_ |= !operation.done && !operation.failed;
      }
      worker_->give_back(holdings_);
      if (at_once && !is_shared()) worker_->disconnect();
    } else {
      keep_forever(worker_);
      keep_forever(traffic_);
    }
    worker_.reset();
  }

  bool flush() {
    if (!worker_->may_hold_bytes()) return true;
    const UcxPass pass;
    return pass && worker_->flush(holdings_);
  }

  Operation& start(int peer) {
    ++traffic_->pending;
    return traffic_->operations.emplace_back(Operation{traffic_.get(), peer});
  }

  void post_sends(int peer, ucp_tag_t bits, ByteView message, bool as_loan = false) {
    const Route route = routes_[peer];
    const ucp_tag_t tag = rank_ | bits | ucp_tag_t{route.branch} << kBranchShift;
    for (std::size_t at = 0; at < message.size(); at += kLargestMessage) {
      Operation& operation = start(peer);
      const UcxPass pass;
      if (!pass) return;
      ucp_ep_h endpoint = worker_->endpoint(route.peer);
      if (endpoint == nullptr) return operation.finish(UCS_ERR_UNREACHABLE);
      ucp_request_param_t params = request_for(operation);
      params.cb.send = on_sent;
      const void* buffer = message.data() + at;
      if (as_loan) {
        operation.loan = message.data() + at;
        buffer = &operation;
        params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        params.datatype = loan_type();
      }
      void* request = ucp_tag_send_nbx(endpoint, buffer, std::min(kLargestMessage, message.size() - at), tag, &params);
      if (!UCS_PTR_IS_PTR(request)) operation.finish(UCS_PTR_STATUS(request));
    }
  }

  void post_receive(int peer, ucp_tag_t bits, std::span<std::byte> into, ByteView* message) {
    Operation& operation = start(peer);
    const UcxPass pass;
    if (!pass) return;
    operation.message = message;
    worker_->expect(routes_[peer].peer);
    ucp_request_param_t params = request_for(operation);
    params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    params.cb.recv = on_received;
    const ucp_tag_t tag = static_cast<ucp_tag_t>(peer) | bits | ucp_tag_t{branch_} << kBranchShift;
    // UCX finds a receive by its tag's hash only if the mask is full, and searches through all the others.
    const ucp_tag_t mask = message != nullptr ? ~kLengthBit : ~ucp_tag_t{0};
    void* request = ucp_tag_recv_nbx(worker_->handle(), into.data(), into.size(), tag, mask, &params);
    if (UCS_PTR_IS_ERR(request)) {
      operation.finish(UCS_PTR_STATUS(request));
    } else if (!operation.done && !operation.failed) {
      operation.receive = request;
    }
  }

  void post_receives(int peer, ucp_tag_t bits, std::span<std::byte> into) {
    for (std::size_t at = 0; at < into.size(); at += kLargestMessage) {
      post_receive(peer, bits, into.subspan(at, std::min(kLargestMessage, into.size() - at)), nullptr);
    }
  }

  void post_fetch(int peer, ucp_tag_t bits, std::size_t size, ByteView& view) {
    std::byte* into = traffic_->scratch.take(size);
    view = {into, size};
    post_receives(peer, bits, {into, size});
  }

  ucp_request_param_t request_for(Operation& operation) const {
    ucp_request_param_t params;
    params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    params.user_data = &operation;
    params.memory_type = cuda_memory_ != nullptr ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
#if UCP_API_VERSION >= UCP_VERSION(1, 14)
    params.memh = cuda_memory_;  // which spares UCX looking the address up, and registering it
    if (cuda_memory_ != nullptr) params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
#endif
    return params;
  }

  ByteView packed(std::span<const ByteView> parts) {
    std::size_t size = 0;
    for (const ByteView part : parts) size += part.size();
    std::byte* const message = traffic_->scratch.take(size);
    std::byte* next = message;
    for (const ByteView part : parts) next = std::copy(part.begin(), part.end(), next);
    return {message, size};
  }

  template <class Predicate>
  std::vector<int> peers_where(Predicate predicate) const {
    const Worker::Lock lock = hold();
    std::vector<int> peers;
    for (const Operation& operation : traffic_->operations) {
      if (predicate(operation)) peers.push_back(operation.peer);
    }
    std::sort(peers.begin(), peers.end());
    peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
    return peers;
  }

  std::shared_ptr<Worker> worker_;
  ucp_mem_h cuda_memory_;
  const std::uint32_t branch_;
  bool has_branched_;
  ucp_tag_t rank_ = 0;
  std::vector<Route> routes_;
  const std::shared_ptr<Traffic> traffic_ = std::make_shared<Traffic>();
  Worker::Holdings holdings_;
  std::uint64_t moves_seen_ = 0;
  bool is_flushing_ = false;
  bool is_within_reach_ = false;  // closed with operations that could not be cancelled
};

}  // namespace

std::unique_ptr<Transport> make_ucx_transport(const UcxOptions& options, bool* lacks_shared_memory) {
  const UcxPass pass;
  pass.require();
  auto worker = std::make_shared<Worker>(options);
  if (lacks_shared_memory != nullptr) *lacks_shared_memory = worker->lacks_shared_memory();
  return std::make_unique<UcxTransport>(std::move(worker));
}

std::unique_ptr<Transport> make_cuda_transport(UcxOptions options, const std::function<std::span<std::byte>()>& block) {
  const UcxPass pass;
  pass.require();
  options.cuda_memory = true;
  auto worker = std::make_shared<Worker>(options);
  const std::span<std::byte> memory = worker->carries_cuda_memory() ? block() : std::span<std::byte>();
  if (memory.empty()) return nullptr;
  ucp_mem_h registered = worker->register_cuda_memory(memory);
  return std::make_unique<UcxTransport>(std::move(worker), registered);
}

}  // namespace dictcomm::detail
