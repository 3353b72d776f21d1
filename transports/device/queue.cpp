#include "transports/device/queue.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <thread>

#include "transports/quarantine.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::uint64_t kUnitsPerMove = 4096;     // one block's work
constexpr std::uint64_t kElementsPerTask = 8192;  // likewise
constexpr std::size_t kLargestBounce = 1 << 20;   // larger copies to and from pageable memory are left to the driver

/// The widest unit that divides all the addresses and lengths whose bits are given.
std::uint32_t unit_for(std::uint64_t bits) { return 1U << std::countr_zero(bits | sizeof(Words)); }

std::uint64_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

void wait_without_limit(const std::function<bool()>& done) {
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    waited < std::chrono::milliseconds(1) ? std::this_thread::yield()
                                          : std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

}  // namespace

Queue::~Queue() {
  if (!busy_) return;
  for (Memory& memory : kept_) keep_forever(std::move(memory));
}

std::byte* Queue::keep(Memory memory) { return kept_.emplace_back(std::move(memory)).get(); }

void Queue::move(const std::byte* from, std::byte* to, std::size_t size) {
  const std::uint32_t unit = unit_for(address(from) | address(to) | (size <= kUnitsPerMove ? size : 0));
  add_moves({from, to, nullptr, 0, 0, unit}, size / unit, -1);
  if (const std::size_t tail = size % unit; tail != 0) move(from + size - tail, to + size - tail, tail);
}

void Queue::move_strided(const Strided& strided, std::byte* packed, bool is_source) {
  // As dimensions in bytes, innermost first, without those that only continue the one before.
  std::vector<std::int64_t> shape{static_cast<std::int64_t>(strided.item_size)};
  std::vector<std::int64_t> strides{1};
  std::int64_t bytes = shape[0];
  for (std::size_t d = strided.shape.size(); d-- > 0;) {
    const std::int64_t stride =
        strided.strides.empty() ? bytes : strided.strides[d] * static_cast<std::int64_t>(strided.item_size);
    bytes *= strided.shape[d];
    if (strided.shape[d] == 1) continue;
    if (stride == shape.back() * strides.back()) {
      shape.back() *= strided.shape[d];
    } else {
      shape.push_back(strided.shape[d]);
      strides.push_back(stride);
    }
  }
  if (bytes == 0) return;
  if (shape.size() == 1) return is_source ? move(strided.data, packed, bytes) : move(packed, strided.data, bytes);

  const std::uint32_t unit =
      unit_for(std::accumulate(strides.begin() + 1, strides.end(), address(strided.data) | address(packed) | shape[0],
                               std::bit_or<std::uint64_t>()));
  shape[0] /= unit;
  strides[0] = unit;
  Layout layout{{}, {}, std::min<int>(static_cast<int>(shape.size()), Layout::kMaxDimensions), is_source ? 1 : 0};
  std::int64_t units = 1;
  for (int d = 0; d < layout.dimensions; ++d) {
    layout.shape[layout.dimensions - 1 - d] = shape[d];
    layout.strides[layout.dimensions - 1 - d] = strides[d];
    units *= shape[d];
  }
  layouts_.push_back(layout);
  // Dimensions beyond a Layout's are walked here.
  for (std::int64_t block = 0; block < bytes / (units * unit); ++block) {
    std::byte* corner = strided.data;
    std::int64_t rest = block;
    for (std::size_t d = layout.dimensions; d < shape.size(); rest /= shape[d++])
      corner += rest % shape[d] * strides[d];
    std::byte* flat = packed + block * units * unit;
    add_moves({is_source ? corner : flat, is_source ? flat : corner, nullptr, 0, 0, unit}, units,
              std::ssize(layouts_) - 1);
  }
}

void Queue::add_moves(Move move, std::uint64_t units, std::ptrdiff_t layout) {
  for (; move.first < units; move.first += kUnitsPerMove) {
    move.count = static_cast<std::uint32_t>(std::min(kUnitsPerMove, units - move.first));
    if (layout >= 0) layout_of_.emplace_back(moves_.size(), layout);
    moves_.push_back(move);
  }
}

void Queue::flush() {
  if (moves_.empty()) return;
  const auto moves = std::as_bytes(std::span(moves_));
  const auto layouts = std::as_bytes(std::span(layouts_));
  std::byte* const host = keep(gpu_.pinned(moves.size() + layouts.size()));
  std::byte* const device = keep(gpu_.scratch(moves.size() + layouts.size()));
  for (const auto& [move, layout] : layout_of_)
    moves_[move].layout = reinterpret_cast<const Layout*>(device + moves.size()) + layout;
  std::copy(layouts.begin(), layouts.end(), std::copy(moves.begin(), moves.end(), host));
  busy_ = true;
  gpu_.api().copy(device, host, moves.size() + layouts.size(), stream_);
  gpu_.api().launch_moves(reinterpret_cast<const Move*>(device), moves_.size(), stream_);
  moves_.clear();
  layouts_.clear();
  layout_of_.clear();
}

void Queue::upload(const std::byte* from, std::byte* to, std::size_t size) {
  if (size > kLargestBounce) return copy_pageable(from, to, size);
  flush();
  if (size == 0) return;
  std::byte* bounce = keep(gpu_.pinned(size));
  std::memcpy(bounce, from, size);
  busy_ = true;
  gpu_.api().copy(to, bounce, size, stream_);
}

void Queue::download(const std::byte* from, std::byte* to, std::size_t size) {
  if (size > kLargestBounce) {
    copy_pageable(from, to, size);
  } else if (size != 0) {
    flush();
    const std::byte* bounce = keep(gpu_.pinned(size));
    busy_ = true;
    gpu_.api().copy(kept_.back().get(), from, size, stream_);
    drain();
    std::memcpy(to, bounce, size);
  }
  finish();
}

void Queue::copy_pageable(const std::byte* from, std::byte* to, std::size_t size) {
  drain();  // the driver would block until the stream is idle, with no deadline
  busy_ = true;
  gpu_.api().copy(to, from, size, stream_);
  drain();
}

Memory Queue::reduce(std::span<Reduction> reductions) {
  flush();
  std::size_t operand_count = 0;
  std::size_t task_count = 0;
  for (const Reduction& reduction : reductions) {
    operand_count += reduction.operands.size();
    task_count += (reduction.count + kElementsPerTask - 1) / kElementsPerTask;
  }
  if (task_count == 0) return nullptr;
  Memory flags = gpu_.pinned(operand_count + reductions.size());
  auto* next_flag = reinterpret_cast<std::uint8_t*>(keep(flags));
  std::fill_n(next_flag, operand_count + reductions.size(), 0);

  const std::size_t size = task_count * sizeof(ReduceTask) + operand_count * sizeof(Operand);
  auto* const tasks = reinterpret_cast<ReduceTask*>(keep(gpu_.pinned(size)));
  auto* const device_tasks = reinterpret_cast<ReduceTask*>(keep(gpu_.scratch(size)));
  auto* const operands = reinterpret_cast<Operand*>(tasks + task_count);
  ReduceTask* next_task = tasks;
  Operand* next_operand = operands;
  for (Reduction& reduction : reductions) {
    ReduceTask task = reduction.task;
    task.operands = reinterpret_cast<const Operand*>(device_tasks + task_count) + (next_operand - operands);
    task.operand_count = static_cast<std::uint32_t>(reduction.operands.size());
    reduction.found = task.found = std::exchange(next_flag, next_flag + task.operand_count + 1);
    next_operand = std::copy(reduction.operands.begin(), reduction.operands.end(), next_operand);
    for (task.first = 0; task.first < reduction.count; task.first += kElementsPerTask) {
      task.count = static_cast<std::uint32_t>(std::min(kElementsPerTask, reduction.count - task.first));
      *next_task++ = task;
    }
  }
  const auto by_wide = [](const ReduceTask& a, const ReduceTask& b) { return a.recipe.wide < b.recipe.wide; };
  if (!std::is_sorted(tasks, next_task, by_wide)) std::sort(tasks, next_task, by_wide);
  busy_ = true;
  gpu_.api().copy(device_tasks, tasks, size, stream_);
  for (ReduceTask *first = tasks, *last = nullptr; first != next_task; first = last) {
    last = std::upper_bound(first, next_task, *first, by_wide);
    gpu_.api().launch_reduce(first->recipe.wide, device_tasks + (first - tasks), last - first, stream_);
  }
  return flags;
}

Memory Queue::checksum(std::span<const std::byte> data) {
  flush();
  Memory parts = gpu_.pinned(kChecksumParts * sizeof(std::uint64_t));
  busy_ = true;
  gpu_.api().launch_checksum(reinterpret_cast<const Words*>(data.data()), data.size() / sizeof(Words),
                             reinterpret_cast<std::uint64_t*>(keep(parts)), stream_);
  return parts;
}

std::uint64_t Queue::checksum_of(const Memory& parts) {
  const auto* first = reinterpret_cast<const std::uint64_t*>(parts.get());
  return std::accumulate(first, first + kChecksumParts, std::uint64_t{0});
}

void Queue::drain() {
  flush();
  // Even with nothing of ours in it: the caller's earlier work on the stream must be done too.
  DeviceEvent event(gpu_.api());
  event.record(stream_);
  const std::function<bool()> done = [&event] { return event.is_done(); };
  waiter_ ? waiter_(done) : wait_without_limit(done);
  busy_ = false;
}

void Queue::finish() {
  if (busy_ || !moves_.empty()) drain();
  kept_.clear();
}

}  // namespace dictcomm::detail
