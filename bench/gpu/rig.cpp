#include "bench/gpu/rig.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

namespace dictcomm::bench {

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw std::runtime_error(fmt::format("{}: {}", what, cudaGetErrorString(status)));
}

Buffer device_buffer(std::size_t size) {
  void* data = nullptr;
  check(cudaMalloc(&data, size), "cudaMalloc");
  return {static_cast<std::byte*>(data), cudaFree};
}

Buffer pinned_buffer(std::size_t size) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, size, cudaHostAllocDefault), "cudaHostAlloc");
  return {static_cast<std::byte*>(data), cudaFreeHost};
}

Config Rig::config(DevicePath path) const {
  return {.timeout = std::chrono::seconds(30), .device = device, .device_path = path};
}

void Rig::copy(void* to, const void* from, std::size_t bytes) const {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
}

void Rig::finish() const { check(cudaStreamSynchronize(stream), "cudaStreamSynchronize"); }

std::byte* Rig::readback(std::size_t bytes) {
  if (bytes > readback_bytes_) {
    readback_ = pinned_buffer(bytes);
    readback_bytes_ = bytes;
  }
  return readback_.get();
}

void Rig::say(const std::string& line) const {
  if (rank != 0) return;
  std::puts(line.c_str());
  std::fflush(stdout);
}

std::vector<std::string> share_text(Communicator& comm, const std::string& text) {
  const auto* first = reinterpret_cast<const std::byte*>(text.data());
  Dict mine;
  mine["text"] = Bytes(first, first + text.size());
  std::vector<std::string> texts;
  for (const Dict& theirs : comm.all_gather(mine)) {
    const auto& bytes = theirs.at("text").as<Bytes>();
    texts.emplace_back(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  return texts;
}

std::string first_complaint(Communicator& comm, const std::string& text) {
  const std::vector<std::string> texts = share_text(comm, text);
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    if (!texts[rank].empty()) return fmt::format("rank {}: {}", rank, texts[rank]);
  }
  return {};
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

std::vector<Timing> take_turns(const Rig& rig, Communicator& comm, const std::vector<Contender*>& contenders,
                               double budget) {
  constexpr int kWarmUps = 2;
  constexpr int kFewestCalls = 3;
  const int most_calls = rig.shares_gpu ? 20 : 200;
  const auto largest = [&comm](double mine) { return comm.all_reduce(mine, {.op = Op::max}).as<double>(); };
  std::vector<std::vector<double>> samples(contenders.size());
  std::vector<Timing> timings(contenders.size());
  double began = 0;
  for (int step = 0; step < kWarmUps + most_calls; ++step) {
    if (step == kWarmUps) began = now();
    if (step >= kWarmUps + kFewestCalls && largest(now() - began) > budget) break;
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      // No two calls have the same values, so none can pass on what another has left behind.
      const auto values = static_cast<int>(step * contenders.size() + i);
      contenders[i]->prepare(values);
      comm.barrier();  // a rank may have fallen asleep in this one, and be late to leave it
      comm.barrier();
      const double start = now();
      contenders[i]->call();
      const double seconds = largest(now() - start);
      if (step >= kWarmUps) samples[i].push_back(seconds);
      timings[i].wrong += static_cast<std::int64_t>(contenders[i]->count_wrong(values));
    }
  }
  for (std::size_t i = 0; i < timings.size(); ++i)
    timings[i] = {median(samples[i]), samples[i].size(), comm.all_reduce(timings[i].wrong).as<std::int64_t>()};
  return timings;
}

}  // namespace dictcomm::bench
