#include "runtime/device/probe.hpp"

#include <algorithm>

#include "base/buffer_pool.hpp"
#include "base/hash.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::uint64_t kPoison = 0xa5a5a5a5a5a5a5a5U;

}  // namespace

std::vector<std::uint64_t> trial_pattern(std::uint64_t seed, std::size_t bytes) {
  std::vector<std::uint64_t> words(bytes / sizeof(std::uint64_t));
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = mix_hash(seed, i) | 1;
  return words;
}

Probe::Probe(Group& group, Gpu* gpu)
    : group_(group),
      gpu_(gpu),
      bytes_(round_up(std::clamp<std::size_t>(5 * group.settings().chunk_bytes, 64 << 10, 5 << 20), 16 << 10)),
      memory_(gpu != nullptr ? gpu->scratch(2 * bytes_, group.waiter()) : allocate_buffer(2 * bytes_)) {
  if (gpu != nullptr) gpu->load_kernels(group.waiter());
}

void Probe::prepare(int to, int from, std::uint64_t nonce) {
  from_ = from;
  nonce_ = nonce;
  if (to >= 0) place(pattern(group_.rank(), to), 0);
  if (from >= 0) place(std::vector(bytes_ / sizeof kPoison, kPoison), bytes_);
}

std::vector<std::uint64_t> Probe::pattern(int from, int to) const {
  return trial_pattern(mix_hash(mix_hash(nonce_, from), to), bytes_);
}

void Probe::place(const std::vector<std::uint64_t>& words, std::size_t offset) {
  const auto* bytes = reinterpret_cast<const std::byte*>(words.data());
  if (gpu_ == nullptr) {
    std::memcpy(memory_.get() + offset, bytes, bytes_);
    return;
  }
  const DeviceStream stream(gpu_->api());
  Queue queue(*gpu_, stream.get(), group_.waiter());
  queue.upload(bytes, queue.keep(memory_) + offset, bytes_);
  queue.finish();
}

std::size_t Probe::start_of(int part) const {
  return std::array{std::size_t{0}, bytes_ / 1024, bytes_ / 1024 + bytes_ / 32, bytes_}.at(part);
}

std::vector<DeviceMessage> Probe::message(int peer, std::size_t offset, int part) const {
  if (peer < 0) return {};
  return {{peer, {memory_.get() + offset + start_of(part), part_bytes(part)}, memory_}};
}

Verdict Probe::judge(int parts) {
  if (from_ < 0) return Verdict::direct;
  const std::size_t size = start_of(parts);
  std::vector<std::uint64_t> arrived(size / sizeof(std::uint64_t));
  if (gpu_ == nullptr) {
    std::memcpy(arrived.data(), memory_.get() + bytes_, size);
  } else {
    const DeviceStream stream(gpu_->api());
    Queue queue(*gpu_, stream.get(), group_.waiter());
    queue.download(queue.keep(memory_) + bytes_, reinterpret_cast<std::byte*>(arrived.data()), size);
  }
  const auto wrong = std::ranges::mismatch(arrived, pattern(from_, group_.rank())).in1;
  if (wrong == arrived.end()) return Verdict::direct;
  return *wrong == 0 ? Verdict::zeros : *wrong == kPoison ? Verdict::nothing_arrived : Verdict::damaged;
}

}  // namespace dictcomm::detail
