#include "runtime/device/probe.hpp"

#include <algorithm>

#include "serialization/buffer_pool.hpp"
#include "serialization/hash.hpp"
#include "transports/device/queue.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::uint64_t kPoison = 0xa5a5a5a5a5a5a5a5U;

Queue queue_for(Exchange& exchange, Gpu& gpu, const DeviceStream& stream) {
  return {gpu, stream.get(), [&exchange](const std::function<bool()>& done) { exchange.wait_until(done); }};
}

}  // namespace

std::vector<std::uint64_t> trial_pattern(std::uint64_t seed, std::size_t bytes) {
  std::vector<std::uint64_t> words(bytes / sizeof(std::uint64_t));
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = mix_hash(seed, i) | 1;
  return words;
}

Probe::Probe(Exchange& exchange, Gpu* gpu, int to, int from, std::uint64_t nonce)
    : exchange_(exchange),
      gpu_(gpu),
      to_(to),
      from_(from),
      nonce_(nonce),
      bytes_(round_up(std::clamp<std::size_t>(5 * exchange.settings().piece_bytes, 64 << 10, 5 << 20), 16 << 10)) {
  if (to >= 0) source_ = place(pattern(exchange.rank(), to));
  if (from >= 0) target_ = place(std::vector(bytes_ / sizeof kPoison, kPoison));
}

std::vector<std::uint64_t> Probe::pattern(int from, int to) const {
  return trial_pattern(mix_hash(mix_hash(nonce_, from), to), bytes_);
}

Memory Probe::place(const std::vector<std::uint64_t>& words) {
  const auto* bytes = reinterpret_cast<const std::byte*>(words.data());
  Memory memory = gpu_ != nullptr ? gpu_->scratch(bytes_) : allocate_buffer(bytes_);
  if (gpu_ == nullptr) {
    std::memcpy(memory.get(), bytes, bytes_);
    return memory;
  }
  const DeviceStream stream(gpu_->api());
  Queue queue = queue_for(exchange_, *gpu_, stream);
  queue.upload(bytes, queue.keep(memory), bytes_);
  queue.finish();
  return memory;
}

std::vector<DeviceMessage> Probe::split(int peer, const Memory& memory) const {
  if (peer < 0) return {};
  const std::size_t small = bytes_ / 1024;
  const std::size_t medium = bytes_ / 32;
  const std::span all(memory.get(), bytes_);
  return {{peer, all.first(small), memory},
          {peer, all.subspan(small, medium), memory},
          {peer, all.subspan(small + medium), memory}};
}

Verdict Probe::judge() {
  if (from_ < 0) return Verdict::direct;
  std::vector<std::uint64_t> arrived(bytes_ / sizeof(std::uint64_t));
  if (gpu_ == nullptr) {
    std::memcpy(arrived.data(), target_.get(), bytes_);
  } else {
    const DeviceStream stream(gpu_->api());
    queue_for(exchange_, *gpu_, stream).download(target_.get(), reinterpret_cast<std::byte*>(arrived.data()), bytes_);
  }
  const auto wrong = std::ranges::mismatch(arrived, pattern(from_, exchange_.rank())).in1;
  if (wrong == arrived.end()) return Verdict::direct;
  return *wrong == 0 ? Verdict::zeros : *wrong == kPoison ? Verdict::nothing_arrived : Verdict::damaged;
}

}  // namespace dictcomm::detail
