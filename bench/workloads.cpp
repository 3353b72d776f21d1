#include "bench/workloads.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace dictcomm::bench {
namespace {

std::uint32_t scramble(std::uint32_t x) {
  for (int round = 0; round < 3; ++round) x = (x ^ (x >> 15)) * 0x9e3779b1U + 1;
  return x ^ (x >> 16);
}

std::uint32_t seed_of(int rank, int step) { return scramble(scramble(rank) + step); }

using Bf16 = std::uint16_t;

// Cheap enough to vectorise: 64 MiB are written and checked around every call.
template <class T = float>
std::int32_t element(std::uint32_t seed, std::size_t position) {
  constexpr int kShift = std::is_same_v<T, Bf16> ? 28 : 22;
  return 1 + static_cast<std::int32_t>((seed + static_cast<std::uint32_t>(position) * 0x9e3779b1U) >> kShift);
}

template <class T>
T stored(std::int32_t number) {
  if constexpr (std::is_same_v<T, Bf16>)
    return static_cast<Bf16>(std::bit_cast<std::uint32_t>(stored<float>(number)) >> 16);
  return static_cast<T>(number);
}

void append(Layout& layout, Field field) {
  if (!layout.empty()) field.first = layout.back().first + layout.back().elements();
  layout.push_back(std::move(field));
}

template <class T>
void fill_as(std::uint32_t seed, std::size_t first, std::span<std::byte> data) {
  auto* values = reinterpret_cast<T*>(data.data());
  for (std::size_t i = 0; i < data.size() / sizeof(T); ++i) values[i] = stored<T>(element<T>(seed, first + i));
}

// Compares with the sum over ranks [low, high).
template <class T>
std::size_t count_wrong_as(const Field& field, int low, int high, int step, std::span<const std::byte> data) {
  const std::size_t size = field.elements();
  if (data.size() != size * sizeof(T)) return size;
  const auto* values = reinterpret_cast<const T*>(data.data());
  std::size_t wrong = 0;
  std::array<std::int32_t, 256> sums;
  for (std::size_t start = 0; start < size; start += sums.size()) {
    const std::size_t count = std::min(sums.size(), size - start);
    sums.fill(0);
    for (int rank = low; rank < high; ++rank) {
      const std::uint32_t seed = seed_of(rank, step);
      for (std::size_t i = 0; i < count; ++i) sums[i] += element<T>(seed, field.first + start + i);
    }
    for (std::size_t i = 0; i < count; ++i) wrong += values[start + i] != stored<T>(sums[i]);
  }
  return wrong;
}

}  // namespace

const std::string& loss_key(int index) {
  static const auto keys = [] {
    std::array<std::string, kLossCount> made;
    for (int i = 0; i < kLossCount; ++i) made[i] = fmt::format("train-losses/mean/branch_{:02}", i);
    return made;
  }();
  return keys[index];
}

double loss_value(int index, int rank, int step) { return element(seed_of(rank, step), index); }

double loss_weight(int rank, int step) { return 1 + scramble(seed_of(rank, step)) % 64; }

std::uint32_t held_losses(bool ragged, int rank, int step) {
  std::uint32_t held = ~0U;
  const std::uint32_t draw = scramble(seed_of(rank, step));
  // Step 0 is whole, so that one call shows every key.
  if (!ragged || step == 0 || draw % 2 == 0) return held;
  const std::uint32_t stride = (draw >> 8) | 1;  // odd, so that the 8 positions are distinct
  for (std::uint32_t i = 0; i < 8; ++i) held &= ~(1U << (((draw >> 1) + i * stride) % kLossCount));
  return held;
}

LossSum expected_loss(int index, bool ragged, int ranks, int step) {
  LossSum sum;
  for (int rank = 0; rank < ranks; ++rank) {
    if (ragged && (held_losses(ragged, rank, step) >> index & 1) == 0) continue;
    sum.value += loss_value(index, rank, step);
    ++sum.holders;
  }
  return sum;
}

double expected_mean(int index, int ranks, int step) {
  double sum = 0, weights = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    sum += loss_weight(rank, step) * loss_value(index, rank, step);
    weights += loss_weight(rank, step);
  }
  return sum / weights;
}

const std::vector<std::string>& Losses::keys(int step) {
  const bool vary = mode_ == Mode::new_keys || mode_ == Mode::in_turn;
  if (!keys_.empty() && !vary) return keys_;
  const int layout = mode_ == Mode::in_turn ? step % kLayouts : step;
  keys_.clear();
  for (int i = 0; i < count_; ++i) {
    const std::string tail = vary ? fmt::format("{}_{:02}", layout, i) : fmt::format("{:02}", i);
    std::string& key = keys_.emplace_back("train-losses/mean/branch_");
    key.resize(key_length_ - std::min(key_length_, tail.size()), '_');
    key += tail;
  }
  return keys_;
}

const Losses::Entries& Losses::entries(int rank, int step) {
  const std::vector<std::string>& all = keys(step);
  const std::uint32_t held = held_losses(mode_ == Mode::ragged, rank, step);
  entries_.resize(count_);
  auto entry = entries_.begin();
  for (int i = 0; i < count_; ++i) {
    if ((held >> i % kLossCount & 1) == 0) continue;
    entry->first = all[i];
    entry++->second = loss_value(i, rank, step);
  }
  entries_.erase(entry, entries_.end());
  return entries_;
}

std::size_t Losses::count_wrong(int ranks, int step, std::size_t size,
                                const std::function<bool(const std::string&, const LossSum&)>& is_right) {
  std::size_t wrong = 0, expected_size = 0;
  for (int i = 0; i < count_; ++i) {
    LossSum sum = expected_loss(i, mode_ == Mode::ragged, ranks, step);
    if (mode_ == Mode::weighted && i != 0) sum.value = expected_mean(i, ranks, step);
    if (sum.holders == 0) continue;
    ++expected_size;
    wrong += !is_right(keys_[i], sum);
  }
  return wrong + (size != expected_size);
}

std::size_t Field::elements() const {
  std::size_t product = 1;
  for (const std::int64_t extent : shape) product *= extent;
  return product;
}

Layout eval_layout(int rank) {
  Layout layout;
  for (int i = 0; i < 16; ++i) append(layout, {{}, fmt::format("val-metrics/per-class/ap_{:02}", i), {5 + 3 * rank}});
  return layout;
}

Layout detections_layout(int rank) {
  constexpr int kImages = 2500;
  Layout layout;
  for (int image = rank * kImages; image < (rank + 1) * kImages; ++image) {
    const std::int64_t objects = 1 + scramble(image) % 100;
    append(layout, {image, "labels", {objects}, true});
    append(layout, {image, "boxes", {objects, 4}});
    append(layout, {image, "scores", {objects}});
  }
  return layout;
}

Layout features_layout(int rank) {
  Layout layout;
  for (int i = 0; i < 8; ++i) append(layout, {{}, fmt::format("features/level_{}", i), {4096 - i - rank % 64, 512}});
  return layout;
}

Layout grads_layout(std::size_t total_bytes, std::size_t keys, bool is_bf16) {
  const std::size_t total = total_bytes / (is_bf16 ? sizeof(Bf16) : sizeof(float));
  Layout layout;
  for (std::size_t i = 0; i < keys; ++i) {
    const auto size = static_cast<std::int64_t>(total * (i + 1) / keys - total * i / keys);
    append(layout, {{}, fmt::format("encoder.layers.{}.weight", i), {size}, false, 0, is_bf16});
  }
  return layout;
}

Layout modules_layout(std::size_t total_bytes, std::size_t keys) {
  const auto columns = static_cast<std::int64_t>(total_bytes / keys / sizeof(float) / 4);
  Layout layout;
  for (std::size_t i = 0; i < keys; ++i)
    append(layout, {.image = i / 8, .name = fmt::format("weight_{}", i % 8), .shape = {4, columns}, .is_tagged = true});
  return layout;
}

std::size_t total_bytes(const Layout& layout) {
  std::size_t total = 0;
  for (const Field& field : layout) total += field.bytes();
  return total;
}

std::size_t top_level_keys(const Layout& layout) {
  std::size_t keys = 0;
  std::optional<std::int64_t> previous;
  for (const Field& field : layout) {
    keys += !field.image || field.image != previous;
    previous = field.image;
  }
  return keys;
}

void fill(const Field& field, int rank, int step, std::span<std::byte> data) {
  (field.integer   ? fill_as<std::int64_t>
   : field.is_bf16 ? fill_as<Bf16>
                   : fill_as<float>)(seed_of(rank, step), field.first, data);
}

std::size_t count_wrong(const Field& field, int rank, int step, std::span<const std::byte> data) {
  return (field.integer ? count_wrong_as<std::int64_t> : count_wrong_as<float>)(field, rank, rank + 1, step, data);
}

std::size_t count_wrong_sums(const Field& field, int ranks, int step, std::span<const std::byte> data) {
  return (field.is_bf16 ? count_wrong_as<Bf16> : count_wrong_as<float>)(field, 0, ranks, step, data);
}

}  // namespace dictcomm::bench
