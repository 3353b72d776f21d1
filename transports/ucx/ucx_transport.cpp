#include "transports/ucx/ucx_transport.hpp"

#include <algorithm>
#include <deque>

#include "base/quarantine.hpp"
#include "base/scratch.hpp"
#include "transports/ucx/exit_gate.hpp"
#include "transports/ucx/worker.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kLargestMessage = std::size_t{256} << 20;  // UCX's protocols are not all safe above 1 GiB
constexpr std::size_t kShortNote = std::size_t{16} << 10;

// A tag is the sender's rank and these bits. An eager message too long for the receive that awaits it goes as its
// length, marked kLengthBit, and then as a body.
constexpr ucp_tag_t kNoteBit = ucp_tag_t{1} << 32;
constexpr ucp_tag_t kLengthBit = ucp_tag_t{1} << 33;
constexpr ucp_tag_t kBodyBit = ucp_tag_t{1} << 34;

/// Late in an exit() on another thread, its operations stand still, as they would with a silent peer.
class UcxTransport final : public Transport {
 public:
  explicit UcxTransport(std::unique_ptr<Worker> worker, ucp_mem_h cuda_memory = nullptr)
      : cuda_memory_(cuda_memory), worker_(std::move(worker)) {}
  UcxTransport(const UcxTransport&) = delete;
  UcxTransport& operator=(const UcxTransport&) = delete;
  ~UcxTransport() override {
    const UcxPass pass;
    pass ? worker_.reset() : keep_forever(std::move(worker_));
  }

  Bytes address() const override {
    const UcxPass pass;
    pass.require();
    return worker_->address();
  }

  void set_peers(int rank, std::vector<Bytes> addresses) override {
    rank_ = static_cast<ucp_tag_t>(rank);
    worker_->set_peers(std::move(addresses));
  }

  void send(int peer, std::span<const ByteView> parts) override {
    // UCX's own gather lists would lose its zero-copy protocols.
    const ByteView message = parts.size() == 1 ? parts[0] : packed(parts);
    post_sends(peer, 0, message);
  }

  void receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> owner) override {
    owners_.push_back(std::move(owner));
    post_receives(peer, 0, into);
  }

  void fetch(int peer, std::size_t size, ByteView& view) override { fetch(peer, 0, size, view); }

  void send_eager(int peer, ByteView message) override {
    // From a copy, since a late peer may still read it after this rank has given up.
    if (message.size() <= kShortNote) return post_sends(peer, kNoteBit, packed({&message, 1}));
    const std::uint64_t length = message.size();
    const ByteView length_bytes = std::as_bytes(std::span(&length, 1));
    post_sends(peer, kNoteBit | kLengthBit, packed({&length_bytes, 1}));
    post_sends(peer, kBodyBit, packed({&message, 1}));
  }

  void fetch_eager(int peer, ByteView& view) override {
    std::byte* into = scratch_.take(kShortNote);
    view = {into, kShortNote};
    post_receive(peer, kNoteBit, {into, kShortNote}, &view);
  }

  void release() override { scratch_.release(); }

  Progress progress() override {
    const bool moved = (pending_ != 0 || is_flushing_) && serve();
    while (!long_notes_.empty()) {
      const Operation* message = long_notes_.back();
      long_notes_.pop_back();
      fetch(message->peer, kBodyBit, ByteReader(*message->message).get<std::uint64_t>(), *message->message);
    }
    is_flushing_ = pending_ == 0 && !flush();
    if (pending_ != 0 || is_flushing_) return moved ? Progress::moving : Progress::idle;
    operations_.clear();
    owners_.clear();
    worker_->settle();
    return Progress::done;
  }

  bool serve() override {
    const UcxPass pass;
    return pass && ucp_worker_progress(worker_->handle()) != 0;
  }

  void sleep(std::chrono::milliseconds limit) override {
    if (const UcxPass pass; pass) worker_->sleep(limit);
  }

  std::vector<int> awaited() const override {
    return peers_where([this](const Operation& operation) { return is_flushing_ || !operation.done; });
  }

  std::vector<int> lost() const override {
    return peers_where([this](const Operation& operation) {
      return !operation.done && (operation.failed || worker_->is_lost(operation.peer));
    });
  }

  void abandon() noexcept override {
    const UcxPass pass;
    if (!pass || !worker_) return;
    for (const Operation& operation : operations_) {
      if (operation.receive != nullptr) ucp_request_cancel(worker_->handle(), operation.receive);
    }
    worker_->disconnect();
    worker_.reset();
    if (pending_ == 0) return;
    for (auto& owner : owners_) keep_forever(std::move(owner));
    keep_forever(std::make_shared<Scratch>(std::move(scratch_)));
  }

  std::string path(int peer) const override {
    const UcxPass pass;
    return pass && worker_ ? worker_->transports(peer) : "";
  }

  std::size_t best_fetch_bytes() const override { return kLargestMessage; }

  Mapping map(std::size_t size) override {
    const UcxPass pass;
    return pass ? worker_->map(size) : Mapping{};
  }

  std::byte* attach(int peer, ByteView key) override {
    const UcxPass pass;
    return pass ? worker_->attach(peer, key) : nullptr;
  }

 private:
  /// One UCX request. One that fails is never done, which leaves its peer among the lost.
  struct Operation {
    UcxTransport* transport;
    int peer;
    ByteView* message = nullptr;
    void* receive = nullptr;  // while it can be cancelled
    bool done = false;
    bool failed = false;

    void finish(ucs_status_t status) {
      receive = nullptr;
      done = status == UCS_OK;
      failed = !done;
      if (done) --transport->pending_;
    }
  };

  static void on_sent(void* request, ucs_status_t status, void* operation) {
    static_cast<Operation*>(operation)->finish(status);
    ucp_request_free(request);
  }

  static void on_received(void* request, ucs_status_t status, const ucp_tag_recv_info_t* info, void* context) {
    auto& operation = *static_cast<Operation*>(context);
    if (status == UCS_OK && operation.message != nullptr) {
      *operation.message = operation.message->first(info->length);
      if ((info->sender_tag & kLengthBit) != 0) operation.transport->long_notes_.push_back(&operation);
    }
    operation.finish(status);
    ucp_request_free(request);
  }

  bool flush() {
    if (!worker_->may_hold_bytes()) return true;
    const UcxPass pass;
    return pass && worker_->flush();
  }

  Operation& start(int peer) {
    ++pending_;
    return operations_.emplace_back(Operation{this, peer});
  }

  void post_sends(int peer, ucp_tag_t bits, ByteView message) {
    for (std::size_t at = 0; at < message.size(); at += kLargestMessage) {
      Operation& operation = start(peer);
      const UcxPass pass;
      if (!pass) return;
      ucp_ep_h endpoint = worker_->endpoint(peer);
      if (endpoint == nullptr) return operation.finish(UCS_ERR_UNREACHABLE);
      ucp_request_param_t params = request_for(operation);
      params.cb.send = on_sent;
      const std::size_t size = std::min(kLargestMessage, message.size() - at);
      void* request = ucp_tag_send_nbx(endpoint, message.data() + at, size, rank_ | bits, &params);
      if (!UCS_PTR_IS_PTR(request)) operation.finish(UCS_PTR_STATUS(request));
    }
  }

  void post_receive(int peer, ucp_tag_t bits, std::span<std::byte> into, ByteView* message) {
    Operation& operation = start(peer);
    const UcxPass pass;
    if (!pass) return;
    operation.message = message;
    worker_->expect(peer);
    ucp_request_param_t params = request_for(operation);
    params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    params.cb.recv = on_received;
    const ucp_tag_t tag = static_cast<ucp_tag_t>(peer) | bits;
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

  void fetch(int peer, ucp_tag_t bits, std::size_t size, ByteView& view) {
    std::byte* into = scratch_.take(size);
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
    std::byte* const message = scratch_.take(size);
    std::byte* next = message;
    for (const ByteView part : parts) next = std::copy(part.begin(), part.end(), next);
    return {message, size};
  }

  template <class Predicate>
  std::vector<int> peers_where(Predicate predicate) const {
    std::vector<int> peers;
    for (const Operation& operation : operations_) {
      if (predicate(operation)) peers.push_back(operation.peer);
    }
    std::sort(peers.begin(), peers.end());
    peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
    return peers;
  }

  ucp_mem_h cuda_memory_;
  ucp_tag_t rank_ = 0;
  Scratch scratch_;
  std::vector<std::shared_ptr<const void>> owners_;
  std::deque<Operation> operations_;
  std::vector<const Operation*> long_notes_;  // whose bodies are yet to be fetched
  std::size_t pending_ = 0;
  bool is_flushing_ = false;
  std::unique_ptr<Worker> worker_;
};

}  // namespace

std::unique_ptr<Transport> make_ucx_transport(const UcxOptions& options, bool* lacks_shared_memory) {
  const UcxPass pass;
  pass.require();
  auto worker = std::make_unique<Worker>(options);
  if (lacks_shared_memory != nullptr) *lacks_shared_memory = worker->lacks_shared_memory();
  return std::make_unique<UcxTransport>(std::move(worker));
}

std::unique_ptr<Transport> make_cuda_transport(UcxOptions options, const std::function<std::span<std::byte>()>& block) {
  const UcxPass pass;
  pass.require();
  options.cuda_memory = true;
  auto worker = std::make_unique<Worker>(options);
  const std::span<std::byte> memory = worker->carries_cuda_memory() ? block() : std::span<std::byte>();
  if (memory.empty()) return nullptr;
  ucp_mem_h registered = worker->register_cuda_memory(memory);
  return std::make_unique<UcxTransport>(std::move(worker), registered);
}

}  // namespace dictcomm::detail
