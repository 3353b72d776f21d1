#include "transports/ucx/worker.hpp"

#include <fmt/format.h>
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

#include <dictcomm/error.hpp>

#include "base/process.hpp"
#include "transports/ucx/choices.hpp"
#include "transports/ucx/cuda_module.hpp"
#include "transports/ucx/defaults.hpp"
#include "transports/ucx/net_devices.hpp"

namespace dictcomm::detail {
namespace {

constexpr auto kCloseLimit = std::chrono::seconds(2);
constexpr int kDrainTurns = 32;
// Each worker takes 4 MiB of each kind of shared memory. A smaller /dev/shm is better left to data loaders.
constexpr std::uint64_t kRoomyDevShm = std::uint64_t{512} << 20;

void check(ucs_status_t status, const char* what) {
  if (status == UCS_OK) return;
  throw Error(Errc::bootstrap, fmt::format("UCX could not {}: {}; check the UCX_* variables, and see `ucx_info -d`",
                                           what, ucs_status_string(status)));
}

/// Some versions complain of a default for a transport that is absent or not in use.
bool is_about_our_defaults(const std::string& line) {
  return line.find("): invalid configuration") != std::string::npos ||
         (line.find("): transport") != std::string::npos && !is_chosen("TLS"));
}

bool is_tcp_socket(int descriptor) {
  int protocol = 0;
  socklen_t length = sizeof protocol;
  return getsockopt(descriptor, SOL_SOCKET, SO_PROTOCOL, &protocol, &length) == 0 && protocol == IPPROTO_TCP;
}

bool dev_shm_is_small() {
  struct statvfs room {};
  return statvfs("/dev/shm", &room) != 0 || std::uint64_t{room.f_bavail} * room.f_frsize < kRoomyDevShm;
}

}  // namespace

Worker::Worker(const UcxOptions& options) : can_wake_(options.single_host || !has_efa()) {
  const SignalsBlocked blocked;  // for UCX's own thread
  const std::set<int> before = open_descriptors();
  HeldLog log;
  std::optional<CudaContextsHidden> hidden;
  options.cuda_memory ? load_cuda_module() : static_cast<void>(hidden.emplace());
  // One kind of shared memory that has run out stops the whole worker, so try without each, and then without both.
  const bool is_cramped = dev_shm_is_small();
  ucs_status_t status = UCS_ERR_NO_RESOURCE;
  for (const std::string_view unwanted : {"", ",posix", ",sysv", ",posix,sysv"}) {
    if (unwanted.empty() && is_cramped && !is_chosen("TLS")) continue;
    log.lines.clear();
    status = start(options, std::string(unwanted));
    lacks_shared_memory_ = unwanted.ends_with("sysv") && (is_cramped || unwanted.starts_with(",posix"));
    if (status == UCS_OK || is_chosen("TLS")) break;
  }
  std::erase_if(log.lines, is_about_our_defaults);
  log.print();
  check(status, "start");
  event_fds_ = close_new_on_exec(before);
  if (!can_wake_) return;
  int event_fd = -1;
  check(ucp_worker_get_efd(handle(), &event_fd), "create an event descriptor");
  event_fds_ = {event_fd};
}

/// `unwanted` are transports, each with a comma before it.
ucs_status_t Worker::start(const UcxOptions& options, const std::string& unwanted) {
  context_.reset();
  ucp_config_t* config = nullptr;
  ucs_status_t read = UCS_OK;
  const auto read_config = [&] { read = ucp_config_read(nullptr, nullptr, &config); };
  options.cuda_memory ? read_config() : load_modules_for_host(read_config);
  if (read != UCS_OK) return read;
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config_owner(config, ucp_config_release);
  set_defaults(config, options, unwanted);

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
  params.features = can_wake_ ? UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP : UCP_FEATURE_TAG;
  params.estimated_num_eps = static_cast<std::size_t>(options.ranks);
  ucp_context_h context = nullptr;
  if (const ucs_status_t status = ucp_init(&params, config, &context); status != UCS_OK) return status;
  context_.reset(context);

  ucp_worker_params_t worker_params{};
  worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  worker_params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  const ucs_status_t status = ucp_worker_create(context, &worker_params, &worker);
  if (status == UCS_OK) worker_.reset(worker);
  return status;
}

Worker::~Worker() {
  HeldLog ignored;  // of peers that left first, and of messages that a failed call never took
  close_endpoints(0);
  // Closing leaves deferred work in UCX, each step of which may defer another. UCX 1.22 can corrupt the heap if it
  // is destroyed with some left, and progress does not count all of it.
  for (int turn = 0; turn < kDrainTurns; ++turn) ucp_worker_progress(handle());
  if (cuda_memory_ != nullptr) ucp_mem_unmap(context_.get(), cuda_memory_);
  worker_.reset();
  context_.reset();
}

bool Worker::carries_cuda_memory() const {
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  return ucp_context_query(context_.get(), &attributes) == UCS_OK &&
         (attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1) != 0;
}

ucp_mem_h Worker::register_cuda_memory(std::span<std::byte> memory) {
  // No type is given, so that UCX's own idea of it shows. Its copies go by that, whatever it is told.
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  params.address = memory.data();
  params.length = memory.size();
  ucp_mem_h registered = nullptr;
  ucp_mem_attr_t attributes{};
  attributes.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE;
  check(ucp_mem_map(context_.get(), &params, &registered), "register GPU memory");
  cuda_memory_ = registered;
  check(ucp_mem_query(registered, &attributes), "describe GPU memory");
  if (attributes.mem_type == UCS_MEMORY_TYPE_CUDA) return registered;
  throw Error(Errc::bootstrap, "UCX takes GPU memory for the host's: " + why_cuda_memory_is_unknown());
}

Bytes Worker::address() const {
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  check(ucp_worker_query(handle(), &attributes), "find its address");
  const auto* first = reinterpret_cast<const std::byte*>(attributes.address);
  Bytes address(first, first + attributes.address_length);
  ucp_worker_release_address(handle(), attributes.address);
  return address;
}

void Worker::set_peers(int rank, std::vector<Bytes> addresses) {
  rank_ = rank;
  for (Bytes& address : addresses) peers_.push_back({std::move(address)});
}

void Worker::connect(int rank) {
  Peer& peer = peers_[static_cast<std::size_t>(rank)];
  ucp_ep_params_t params{};
  params.field_mask =
      UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(peer.address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {[](void* lost, ucp_ep_h, ucs_status_t) { *static_cast<bool*>(lost) = true; }, &peer.lost};
  HeldLog log;
  const ucs_status_t status = ucp_ep_create(handle(), &params, &peer.endpoint);
  if (status != UCS_OK) peer = {{}, nullptr, true};
  // Only UCX can say why it has no way to a peer. Its other complaints are about one that has died.
  if (status == UCS_ERR_UNREACHABLE) log.print();
  has_new_sockets_ = true;
  newly_connected_.push_back(rank);
}

// Over TCP a send is complete once UCX has copied it, and the rest leaves only while this worker is progressed. Other
// transports need nothing more of the sender, and a flush would cost them a round trip.
bool Worker::flush(Holdings& holdings) {
  for (; !newly_connected_.empty(); newly_connected_.pop_back())
    uses_tcp_ = uses_tcp_ || transports(newly_connected_.back()).find("tcp") != std::string::npos;
  if (!uses_tcp_) return true;
  if (holdings.flush == nullptr) {
    ucp_request_param_t params;
    params.op_attr_mask = 0;
    void* const request = ucp_worker_flush_nbx(handle(), &params);
    if (!UCS_PTR_IS_PTR(request)) return true;
    holdings.flush = request;
  }
  if (ucp_request_check_status(holdings.flush) == UCS_INPROGRESS) return false;
  ucp_request_free(std::exchange(holdings.flush, nullptr));
  return true;
}

void Worker::settle() {
  if (!std::exchange(has_new_sockets_, false)) return;
  close_watched_on_exec(event_fds_);
}

std::string Worker::transports(int rank) const {
  ucp_ep_h endpoint = peers_[static_cast<std::size_t>(rank)].endpoint;
  if (endpoint == nullptr || is_lost(rank)) return "";
  // UCX 1.13 tells this only in print, with a line such as "lane[0]:  2:sysv/memory.0 md[2] -> ..." for each lane.
  char* text = nullptr;
  std::size_t length = 0;
  FILE* stream = open_memstream(&text, &length);
  if (stream == nullptr) return "";
  ucp_ep_print_info(endpoint, stream);
  std::fclose(stream);
  const std::unique_ptr<char, void (*)(void*)> owner(text, std::free);
  std::string names;
  for (const char* lane = text; (lane = std::strstr(lane, "lane[")) != nullptr; ++lane) {
    std::array<char, 32> name{};
    if (std::sscanf(lane, "lane[%*d]: %*d:%31[^/\n]", name.data()) != 1 || names.find(name.data()) != std::string::npos)
      continue;
    names += (names.empty() ? "" : "+") + std::string(name.data());
  }
  return names;
}

// A key is the memory's address in its owner, then UCX's packed key.
Transport::Mapping Worker::map(std::size_t size, Holdings& holdings) {
  HeldLog ignored;  // the caller does without
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
  params.length = size;
  params.flags = UCP_MEM_MAP_ALLOCATE;
  ucp_mem_h memory = nullptr;
  if (ucp_mem_map(context_.get(), &params, &memory) != UCS_OK) return {};
  holdings.mapped.push_back(memory);
  ucp_mem_attr_t attributes{};
  attributes.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
  void* packed = nullptr;
  std::size_t length = 0;
  if (ucp_mem_query(memory, &attributes) != UCS_OK || ucp_rkey_pack(context_.get(), memory, &packed, &length) != UCS_OK)
    return {};
  ByteWriter key;
  key.put(reinterpret_cast<std::uint64_t>(attributes.address));
  key.append({static_cast<const std::byte*>(packed), length});
  ucp_rkey_buffer_release(packed);
  return {static_cast<std::byte*>(attributes.address), Bytes(key.view().begin(), key.view().end())};
}

std::byte* Worker::attach(int rank, ByteView key, Holdings& holdings) {
  HeldLog ignored;  // the caller does without
  ByteReader reader(key);
  const auto address = reader.get<std::uint64_t>();
  ucp_ep_h peer = endpoint(rank);
  ucp_rkey_h unpacked = nullptr;
  if (peer == nullptr || ucp_ep_rkey_unpack(peer, reader.rest().data(), &unpacked) != UCS_OK) return nullptr;
  holdings.attached.push_back(unpacked);
  void* data = nullptr;
  return ucp_rkey_ptr(unpacked, address, &data) == UCS_OK ? static_cast<std::byte*>(data) : nullptr;
}

void Worker::give_back(Holdings& holdings) noexcept {
  HeldLog ignored;
  if (holdings.flush != nullptr) ucp_request_free(holdings.flush);
  for (ucp_rkey_h key : holdings.attached) ucp_rkey_destroy(key);
  for (ucp_mem_h memory : holdings.mapped) ucp_mem_unmap(context_.get(), memory);
  holdings = {};
}

bool Worker::progress() {
  if (ucp_worker_progress(handle()) == 0) return false;
  ++moves_;
  wake_sleepers();
  return true;
}

void Worker::wake_sleepers() {
  if (sleepers_ != 0) ucp_worker_signal(handle());
}

void Worker::sleep(std::chrono::milliseconds limit, int also, Lock lock) {
  const bool is_shared = lock.owns_lock();
  if (!can_wake_ || ucp_worker_arm(handle()) != UCS_OK) {
    wake_sleepers();  // the attempt may have taken the event that was theirs
    if (progress()) return;
    // No event will say when UCX can go on, as with a send to a full queue.
    constexpr timespec kPause{0, 200'000};
    if (is_shared) lock.unlock();
    nanosleep(&kPause, nullptr);
    return;
  }
  pollfd events[] = {{*event_fds_.begin(), POLLIN, 0}, {also, POLLIN, 0}};
  ++sleepers_;
  if (is_shared) lock.unlock();
  poll(events, std::size(events), static_cast<int>(limit.count()));
  if (is_shared) lock.lock();
  --sleepers_;
}

// UCX 1.22 says goodbye over TCP with a send that spins until there is room, which is for ever if the peer is stopped
// or cut off. After shutdown() that fails instead, and the kernel still delivers what it has been given.
void Worker::end_tcp_streams(bool at_once) const {
  const auto deadline = std::chrono::steady_clock::now() + kCloseLimit;
  for (const int descriptor : watched_by(event_fds_)) {
    if (!is_tcp_socket(descriptor)) continue;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    pollfd room{descriptor, POLLOUT, 0};
    if (at_once || poll(&room, 1, std::max(static_cast<int>(left.count()), 0)) <= 0) shutdown(descriptor, SHUT_WR);
  }
}

void Worker::close_endpoints(std::uint32_t flags) noexcept {
  HeldLog ignored;
  if (std::ranges::count(peers_, nullptr, &Peer::endpoint) == std::ssize(peers_)) return;
  end_tcp_streams(flags != 0 || std::ranges::any_of(peers_, &Peer::is_stuck));
  std::vector<void*> requests;
  for (Peer& peer : peers_) {
    if (peer.endpoint == nullptr) continue;
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = peer.lost || peer.is_stuck ? std::uint32_t{UCP_EP_CLOSE_FLAG_FORCE} : flags;
    void* request = ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &params);
    if (UCS_PTR_IS_PTR(request)) requests.push_back(request);
    peer.lost = true;
  }
  const auto deadline = std::chrono::steady_clock::now() + kCloseLimit;
  for (void* request : requests) {
    while (ucp_request_check_status(request) == UCS_INPROGRESS && std::chrono::steady_clock::now() < deadline) {
      if (ucp_worker_progress(handle()) == 0) sleep(std::chrono::milliseconds(1));
    }
    ucp_request_free(request);
  }
}

}  // namespace dictcomm::detail
