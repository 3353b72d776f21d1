#include "runtime/collectives/reduce/device_room.hpp"

#include <algorithm>

#include "runtime/collectives/reduce/device_reduce.hpp"
#include "runtime/collectives/reduce/stripes.hpp"

namespace dictcomm::detail {
namespace {

bool may_be_on_device(const Cell& cell) { return (cell.facts.flags & Facts::kOnDevice) != 0 && cell.facts.count != 0; }

/// Never zero, as an empty tensor needs an address too.
std::size_t result_bytes(const Cell& cell, bool in_place) {
  const Form& form = cell.slot->form;
  const bool is_tensor = form.category() == Category::tensor;
  const std::size_t bytes = is_tensor ? form.extent * item_size(recipe_of(cell, in_place).output) : 0;
  return round_up(std::max<std::size_t>(bytes, 1), Reservation::kAlignment);
}

}  // namespace

bool spare_suffices(const Tally& tally, int ranks, bool in_place) {
  bool all_have_one = false;
  std::size_t bytes = 0;
  for (const std::uint32_t position : tally.order()) {
    const Cell& cell = tally.cell(position);
    if (!may_be_on_device(cell)) continue;
    all_have_one |= (cell.facts.flags & Facts::kOnHost) == 0 && std::cmp_equal(cell.facts.holders, ranks);
    bytes += result_bytes(cell, in_place);
  }
  return all_have_one && bytes <= Devices::kSpareBytes && (tally.flags() & NoteHead::kTensorsFollow) == 0;
}

DeviceRoom measure_room(const ResultBuilder::Request& request, const Group& group, Devices& devices) {
  std::vector<const Held*> own(request.tally.size());
  for (const Held& held : request.held) {
    if (held.role != Role::rule && held.slot->form.has_elements()) own[held.slot->node->cell] = &held;
  }
  DeviceRoom room;
  std::size_t written_back = 0;
  std::size_t striped = 0;
  for (const std::uint32_t position : request.tally.order()) {
    const Cell& cell = request.tally.cell(position);
    const Form& form = cell.slot->form;
    const Held* held = own[position];
    if (!may_be_on_device(cell) || !(held != nullptr ? held->slot->form.is_on_device() : devices.gpu() != nullptr))
      continue;
    room.is_needed = true;
    const bool keeps_storage = request.in_place && held != nullptr;
    if (!keeps_storage) room.results += result_bytes(cell, request.in_place);
    const Tensor* tensor = held != nullptr ? &held->value->as<Tensor>() : nullptr;
    if (form.category() == Category::tensor && is_device_job(cell, request.device_jobs)) {
      striped += StripeCutter::cost(recipe_of(cell, request.in_place), form.extent);
      if (tensor != nullptr && !tensor->is_contiguous()) room.scratch += packed_size({&tensor, 1});
    } else if (keeps_storage) {
      written_back += packed_size({&tensor, 1});
    }
  }
  room.scratch += write_back_room(written_back) + stripe_room(group, striped);
  return room;
}

}  // namespace dictcomm::detail
