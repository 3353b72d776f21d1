#include "transports/cuda/queue.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

#include "base/quarantine.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::uint64_t kUnitsPerMove = 4096;     // one block's work
constexpr std::uint64_t kElementsPerTask = 8192;  // likewise
// Pageable memory goes through two pinned buffers of this size in turn, as the driver would block on it.
constexpr std::size_t kBounceBytes = 4 << 20;

/// The widest unit that divides all the addresses and lengths whose bits are given.
std::uint32_t unit_for(std::uint64_t bits) { return 1U << std::countr_zero(bits | sizeof(Words)); }

std::uint64_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace

void refuse_capture(Gpu& gpu, Stream stream) {
  if (!gpu.api().is_captured(stream)) return;
  throw Error(Errc::invalid_argument,
              "the stream is being captured into a CUDA graph, which cannot hold dictcomm's work; do this outside the "
              "capture");
}

Queue::Queue(Gpu& gpu, Stream stream, Waiter waiter, DeviceAllocator allocator)
    : gpu_(gpu), stream_(stream), waiter_(std::move(waiter)), allocator_(std::move(allocator)) {
  refuse_capture(gpu, stream);
  gpu.load_kernels(waiter_);
  if (gpu.pinned_access() == Gpu::PinnedAccess::unknown) probe_pinned(gpu, waiter_);
  gpu.collect();
}

Queue::~Queue() {
  if (!busy_) return;
  keep_forever(scratch_.block());
  for (Memory& memory : kept_) keep_forever(std::move(memory));
}

Memory Queue::scratch(std::size_t size) {
  const Memory reserved = scratch_.take(size);
  return reserved ? reserved : gpu_.scratch(size, waiter_);
}

Memory Queue::result(std::size_t size) {
  const Memory reserved = results_.take(size);
  return reserved ? reserved : gpu_.result(size, waiter_, allocator_, stream_);
}

void Queue::reserve(std::size_t results, std::size_t scratch) {
  if (results != 0) results_ = {gpu_.result(results, waiter_, allocator_, stream_), results};
  if (scratch != 0) scratch_ = {gpu_.scratch(scratch, waiter_), scratch};
}

std::byte* Queue::keep(Memory memory) { return kept_.emplace_back(std::move(memory)).get(); }

void Queue::move(const std::byte* from, std::byte* to, std::size_t size) {
  const std::uint32_t unit = unit_for(address(from) | address(to) | (size <= kUnitsPerMove ? size : 0));
  add_moves({.from = from, .to = to, .unit = unit}, size / unit, -1);
  if (const std::size_t tail = size % unit; tail != 0) move(from + size - tail, to + size - tail, tail);
}

void Queue::summed_move(std::span<const std::byte> from, std::byte* to, std::uint64_t position,
                        std::uint64_t& checksum) {
  constexpr std::size_t kBytesPerMove = kUnitsPerMove * sizeof(Words);
  for (std::size_t at = 0; at < from.size(); at += kBytesPerMove) {
    moves_.push_back({.from = from.data() + at,
                      .to = to + at,
                      .checksum = &checksum,
                      .first = position + at / sizeof(Words),
                      .count = static_cast<std::uint32_t>(std::min(kBytesPerMove, from.size() - at))});
  }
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
    add_moves({.from = is_source ? corner : flat, .to = is_source ? flat : corner, .unit = unit}, units,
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

/// Where a kernel is to read the tasks that will be in `pinned`. It is slower to leave them there, but a call must not
/// fail halfway for want of so little.
std::byte* Queue::place_tasks(std::byte* pinned, std::size_t size) {
  if (!reaches_pinned()) return keep(gpu_.scratch(size, waiter_));
  Memory device = waits_ ? gpu_.try_scratch(size, waiter_) : nullptr;
  return device ? keep(std::move(device)) : pinned;
}

std::byte* Queue::for_kernel(std::byte* pinned, std::size_t size, bool is_read_back) {
  if (reaches_pinned() || size == 0) return pinned;
  std::byte* const device = keep(gpu_.scratch(size, waiter_));
  copy(device, pinned, size);
  if (is_read_back) read_backs_.push_back({pinned, device, size});
  return device;
}

void Queue::copy(std::byte* to, const std::byte* from, std::size_t size) {
  busy_ = true;
  if (to != from) gpu_.api().copy(to, from, size, stream_);
}

/// Each block adds to a checksum through a place of its own in pinned memory, which replaces that in its task.
template <class Tasks>
void Queue::give_shares(Tasks&& tasks) {
  const auto count = std::ranges::count_if(tasks, [](const auto& task) { return task.checksum != nullptr; });
  if (count == 0) return;
  const std::size_t size = count * sizeof(std::uint64_t);
  std::byte* const shares = keep(pinned(size));
  const auto* next = reinterpret_cast<const std::uint64_t*>(shares);
  auto* next_in_kernel = reinterpret_cast<std::uint64_t*>(for_kernel(shares, size, true));
  for (auto& task : tasks) {
    if (task.checksum != nullptr) shares_.emplace_back(std::exchange(task.checksum, next_in_kernel++), next++);
  }
}

void Queue::flush() {
  if (!moves_.empty()) launch_moves();
  for (const auto& [pinned, device, size] : read_backs_) copy(pinned, device, size);
  read_backs_.clear();
}

void Queue::launch_moves() {
  give_shares(moves_);
  const auto moves = std::as_bytes(std::span(moves_));
  const auto layouts = std::as_bytes(std::span(layouts_));
  std::byte* const host = keep(pinned(moves.size() + layouts.size()));
  // A block reads its Move once, which is quicker from where it lies. A Layout is read for each unit.
  std::byte* const device =
      layouts.empty() && reaches_pinned() ? host : place_tasks(host, moves.size() + layouts.size());
  for (const auto& [move, layout] : layout_of_)
    moves_[move].layout = reinterpret_cast<const Layout*>(device + moves.size()) + layout;
  std::copy(layouts.begin(), layouts.end(), std::copy(moves.begin(), moves.end(), host));
  copy(device, host, moves.size() + layouts.size());
  gpu_.api().launch_moves(reinterpret_cast<const Move*>(device), moves_.size(), stream_);
  moves_.clear();
  layouts_.clear();
  layout_of_.clear();
}

void Queue::upload(const std::byte* from, std::byte* to, std::size_t size) {
  flush();
  std::array<std::byte*, 2> bounces{};
  std::array<Condition, 2> is_free;
  for (std::size_t at = 0, turn = 0; at < size; at += kBounceBytes, turn ^= 1) {
    const std::size_t length = std::min(kBounceBytes, size - at);
    if (is_free[turn]) waiter_(is_free[turn]);
    if (bounces[turn] == nullptr) bounces[turn] = keep(pinned(length));
    std::memcpy(bounces[turn], from + at, length);
    copy(to + at, bounces[turn], length);
    if (size - at > 2 * kBounceBytes) is_free[turn] = gpu_.api().end_of(stream_);
  }
}

void Queue::download(const std::byte* from, std::byte* to, std::size_t size) {
  flush();
  std::array<std::byte*, 2> bounces{};
  const auto length = [size](std::size_t at) { return std::min(kBounceBytes, size - at); };
  const auto bounce = [&](std::size_t at) -> std::byte*& { return bounces[at / kBounceBytes % 2]; };
  const auto start = [&](std::size_t at) {
    if (at >= size) return Condition();
    if (bounce(at) == nullptr) bounce(at) = keep(gpu_.pinned(length(at)));
    copy(bounce(at), from + at, length(at));
    return gpu_.api().end_of(stream_);
  };
  Condition next = start(0);
  for (std::size_t at = 0; at < size; at += kBounceBytes) {
    waiter_(std::exchange(next, start(at + kBounceBytes)));
    busy_ = static_cast<bool>(next);
    std::memcpy(to + at, bounce(at), length(at));
  }
  finish();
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
  const std::size_t flag_count = operand_count + reductions.size();
  Memory flags = gpu_.pinned(flag_count);
  auto* next_flag = reinterpret_cast<std::uint8_t*>(keep(flags));
  std::fill_n(next_flag, flag_count, 0);
  auto* next_kernel_flag = reinterpret_cast<std::uint8_t*>(for_kernel(flags.get(), flag_count, true));

  const std::size_t size = task_count * sizeof(ReduceTask) + operand_count * sizeof(Operand);
  std::byte* const host = keep(gpu_.pinned(size));
  std::byte* const device = place_tasks(host, size);
  auto* const tasks = reinterpret_cast<ReduceTask*>(host);
  auto* const device_tasks = reinterpret_cast<ReduceTask*>(device);
  auto* const operands = reinterpret_cast<Operand*>(tasks + task_count);
  ReduceTask* next_task = tasks;
  Operand* next_operand = operands;
  for (Reduction& reduction : reductions) {
    ReduceTask task = reduction.task;
    task.operands = reinterpret_cast<const Operand*>(device_tasks + task_count) + (next_operand - operands);
    task.checksum = reduction.checksum;
    task.operand_count = static_cast<std::uint32_t>(reduction.operands.size());
    reduction.found = std::exchange(next_flag, next_flag + task.operand_count + 1);
    task.found = std::exchange(next_kernel_flag, next_kernel_flag + task.operand_count + 1);
    next_operand = std::copy(reduction.operands.begin(), reduction.operands.end(), next_operand);
    for (task.first = 0; task.first < reduction.count; task.first += kElementsPerTask) {
      task.count = static_cast<std::uint32_t>(std::min(kElementsPerTask, reduction.count - task.first));
      *next_task++ = task;
    }
  }
  const auto by_wide = [](const ReduceTask& a, const ReduceTask& b) { return a.recipe.wide < b.recipe.wide; };
  if (!std::is_sorted(tasks, next_task, by_wide)) std::sort(tasks, next_task, by_wide);
  give_shares(std::span(tasks, task_count));
  copy(device, host, size);
  for (ReduceTask *first = tasks, *last = nullptr; first != next_task; first = last) {
    last = std::upper_bound(first, next_task, *first, by_wide);
    gpu_.api().launch_reduce(first->recipe.wide, device_tasks + (first - tasks), last - first, stream_);
  }
  return flags;
}

void Queue::note_end() {
  busy_ = false;
  for (const auto& [checksum, share] : shares_) *checksum += *share;
  shares_.clear();
}

void Queue::drain() {
  flush();
  // Even with nothing of ours in it: the caller's earlier work on the stream must be done too.
  waiter_(gpu_.api().end_of(stream_));
  note_end();
}

void Queue::finish() {
  if (!waits_) {
    flush();
    busy_ = false;
  } else if (busy_ || !moves_.empty()) {
    drain();
  }
  kept_.clear();
}

bool Queue::finish_within(std::chrono::milliseconds limit) {
  flush();
  if (!wait_briefly(gpu_.api().end_of(stream_), limit, waiter_)) return false;
  note_end();
  kept_.clear();
  return true;
}

Queue after_all_streams(Device device) {
  Gpu& gpu = Gpu::open(device);
  wait_outside_call(gpu.api().end_of_all_streams());
  return {gpu, Stream()};
}

}  // namespace dictcomm::detail
