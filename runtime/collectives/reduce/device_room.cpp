#include "runtime/collectives/reduce/device_room.hpp"

#include <algorithm>

#include "runtime/collectives/reduce/device_mover.hpp"

namespace dictcomm::detail {
namespace {

bool may_be_on_device(const Outcome::Row& row) { return row.given.on_device && row.counts.contributors != 0; }

/// Never zero, as an empty tensor needs an address too.
std::size_t result_bytes(const Outcome& outcome, const Outcome::Row& row) {
  const bool is_tensor = row.form().category() == Category::tensor;
  const std::size_t bytes = is_tensor ? row.form().extent * item_size(outcome.recipe_of(row).output) : 0;
  return round_up(std::max<std::size_t>(bytes, 1), Reservation::kAlignment);
}

}  // namespace

bool spare_suffices(const Outcome& outcome, std::uint32_t ranks) {
  bool all_have_one = false;
  std::size_t bytes = 0;
  for (const Outcome::Row& row : outcome.rows) {
    if (!may_be_on_device(row)) continue;
    all_have_one |= !row.given.on_host && row.counts.holders == ranks;
    bytes += result_bytes(outcome, row);
  }
  return all_have_one && bytes <= Devices::kSpareBytes;
}

DeviceRoom measure_room(const ResultBuilder::Request& request, const Group& group, ReduceScatter& steps,
                        Devices& devices) {
  const Outcome& outcome = request.outcome;
  DeviceRoom room;
  std::size_t written_back = 0;
  std::size_t chunked = 0;
  for (const std::uint32_t field : outcome.order) {
    const Outcome::Row& row = outcome.rows[field];
    const Leaf* own = request.leaves.at(field);
    const bool holds = own != nullptr && own->form().has_elements();
    if (!may_be_on_device(row) || !(holds ? own->form().is_on_device() : devices.gpu() != nullptr)) continue;
    room.is_needed = true;
    const bool keeps_storage = outcome.terms.in_place && holds;
    if (!keeps_storage) room.results += result_bytes(outcome, row);
    const Tensor* tensor = holds ? &own->value->as<Tensor>() : nullptr;
    if (row.form().category() == Category::tensor && row.is_device_job(request.device_jobs)) {
      chunked += SlabCutter::cost(outcome.recipe_of(row), row.form().extent, steps.schedule(group));
      if (holds && !tensor->is_contiguous()) room.scratch += packed_size({&tensor, 1});
    } else if (keeps_storage) {
      written_back += packed_size({&tensor, 1});
    }
  }
  room.scratch += write_back_room(written_back) + device_reduce_room(group, steps, chunked);
  return room;
}

}  // namespace dictcomm::detail
