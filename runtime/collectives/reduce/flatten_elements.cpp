// What the Flattener does with the leaves' elements, once it has the leaves.
#include "runtime/collectives/reduce/flatten.hpp"
#include "runtime/collectives/reduce/kernels.hpp"
#include "runtime/device/tensor_moves.hpp"
#include "serialization/tensor_access.hpp"

namespace dictcomm::detail {

void Flattener::read_elements(bool all) {
  for (const std::uint32_t position : leaves_->scattered) {
    Leaf& leaf = leaves_->all[position];
    if (leaf.form().has_elements() && !leaf.form().is_on_device())
      leaf.elements = copies_.emplace_back(readable(leaf.value->as<Tensor>())).raw_data();
  }
  download([&](std::size_t position) { return all || leaves_->all[position].form().category() == Category::number; });
}

void Flattener::download(const std::function<bool(std::size_t position)>& wanted) {
  std::vector<Leaf*> chosen;
  std::vector<const Tensor*> tensors;
  for (const std::uint32_t position : leaves_->scattered) {
    Leaf& leaf = leaves_->all[position];
    if (!leaf.is_only_on_device() || !wanted(position)) continue;
    chosen.push_back(&leaf);
    tensors.push_back(&leaf.value->as<Tensor>());
  }
  if (chosen.empty()) return;
  Queue queue = devices_.queue(request_->options.stream);
  auto leaf = chosen.begin();
  for (Tensor& copy : copy_tensors(queue, tensors, Device()))
    (*leaf++)->elements = copies_.emplace_back(std::move(copy)).raw_data();
}

void Flattener::find_non_finite() {
  Leaves& leaves = *leaves_;
  std::vector<const Tensor*> on_device;
  for (const std::uint32_t position : leaves.scattered) {
    const Leaf& leaf = leaves.all[position];
    if (leaves.contributes(leaf) && leaf.is_only_on_device()) on_device.push_back(&leaf.value->as<Tensor>());
  }
  std::vector<bool> finite;
  if (!on_device.empty()) {
    Queue queue = devices_.queue(request_->options.stream);
    finite = finite_on_device(queue, on_device);
  }
  auto next = finite.begin();
  for (Leaf& leaf : leaves.all) {
    if (leaf.is_real && is_finite(std::bit_cast<double>(leaf.bits))) continue;
    if (!leaves.contributes(leaf) ||
        (leaf.is_only_on_device() ? *next++ : all_finite(leaf.form().dtype(), leaf.data(), leaf.form().extent)))
      continue;
    if (request_->options.non_finite == NonFinite::error)
      refuse(Errc::non_finite, leaf.value, "holds a NaN or an infinity");
    leaves.any_skipped = leaf.is_skipped = true;
  }
}

}  // namespace dictcomm::detail
