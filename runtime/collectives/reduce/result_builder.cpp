#include "runtime/collectives/reduce/result_builder.hpp"

#include "runtime/collectives/reduce/finish_numbers.hpp"
#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

// Beyond this a result's tensors go back to the pool, where any call can use them.
constexpr std::uint64_t kMostRecycledBytes = 256 << 10;

/// Stores a value under the form's tags.
void store(Value& target, const Form& form, Value value) {
  for (auto tag = form.tags.rbegin(); tag != form.tags.rend(); ++tag) value = Value::tagged(*tag, std::move(value));
  target = std::move(value);
}

Target number_at(const void* element, DType dtype, const Outcome::Row& row) {
  return {const_cast<void*>(element), dtype, dtype == DType::f64 && !is_exact(row)};
}

}  // namespace

inline const Leaf* ResultBuilder::own(std::uint32_t cell) const { return request_->leaves.at(cell); }

inline bool ResultBuilder::keeps_storage(std::uint32_t cell) const {
  return request_->outcome.terms.in_place && own(cell) != nullptr && own(cell)->form().is_tensor();
}

void ResultBuilder::prepare(const Request& request) {
  request_ = &request;
  const Outcome& outcome = request.outcome;
  if (outcome.shelf && outcome.shelf->take(request.output)) {
    way_ = Way::recycled;
    return;
  }
  const bool is_plain = outcome.terms.in_place && outcome.is_all_storage && request.leaves.scattered.empty();
  way_ = is_plain && !outcome.any_on_device ? Way::own_storage : Way::built;
  new_tensors_.clear();
  if (way_ != Way::built || request.plan.tensors_end == request.plan.numbers) return;
  for (const std::uint32_t cell : outcome.order) {
    const Row& row = outcome.rows[cell];
    if (row.form().category() != Category::tensor || row.counts.contributors == 0 || keeps_storage(cell) ||
        (row.form().extent != 0 && row.is_device_job(request.device_jobs)))
      continue;
    new_tensors_.push_back(Tensor::empty(outcome.recipe_of(row).output, row.form().shape));
  }
}

inline Value& ResultBuilder::place(std::uint32_t cell, const Row& row) {
  const Key& key = row.slot->node->key;
  const Link& parent = links_[request_->plan.cells[cell].parent + 1];  // which wraps round at the top
  if (parent.fresh != nullptr) return parent.fresh->append(key);
  if (request_->outcome.terms.in_place && own(cell) != nullptr) return const_cast<Value&>(*own(cell)->value);
  if (parent.dict != nullptr) return (*parent.dict)[key];
  if (parent.list == nullptr || !key.is_integer() || static_cast<std::uint64_t>(key.integer()) >= parent.list->size()) {
    throw_corrupt("a key has no place in its parent");
  }
  return (*parent.list)[key.integer()];
}

inline Target ResultBuilder::build_number(std::uint32_t cell, const Row& row) {
  const Form& form = row.form();
  Value& value = *links_[cell + 1].value;
  if (row.dtypes == 1U << static_cast<int>(DType::f64) && (form.head.flags | row.tensor_dtypes) == 0 &&
      form.op() < Op::any) {
    value = 0.0;
    return {const_cast<std::int64_t*>(&ValueAccess::bits(value)), DType::f64, true};
  }
  if (keeps_storage(cell)) return number_at(use_own_tensor(cell), own(cell)->form().dtype(), row);
  DType dtype = result_dtype(form.op(), row.dtypes);
  if (row.tensor_dtypes != 0) {
    // A key added in place gets the dtype that its holders keep, where they have but one.
    if (request_->outcome.terms.in_place && std::has_single_bit(row.dtypes)) dtype = form.dtype();
    Tensor tensor = Tensor::empty(dtype, std::vector<std::int64_t>(row.dimensions, 1));
    return number_at(store_tensor(cell, row, std::move(tensor)), dtype, row);
  }
  // A result that overflows is not written, and in place leaves an integer as it was.
  const std::int64_t before = is_scalar(bare(value)) ? ValueAccess::bits(bare(value)) : 0;
  store(value, form, dtype == DType::boolean ? Value(false) : is_integral(dtype) ? Value(before) : Value(0.0));
  return number_at(&ValueAccess::bits(bare(value)), is_integral(dtype) ? DType::i64 : DType::f64, row);
}

std::span<const Target> ResultBuilder::build() {
  const Request& request = *request_;
  const Outcome& outcome = request.outcome;
  if (way_ == Way::recycled) return Skeleton::of(request.output).targets;
  if (way_ == Way::own_storage) {
    targets_.resize(outcome.rows.size());
    if (outcome.order.size() != outcome.rows.size()) std::ranges::fill(targets_, Target());
    for (std::size_t i = 0; i < request.leaves.all.size(); ++i) {
      const Leaf& leaf = request.leaves.all[i];
      const std::uint32_t cell = request.leaves.cells[i];
      targets_[cell] = cell < request.plan.numbers ? number_at(leaf.elements, leaf.form().dtype(), outcome.rows[cell])
                                                   : Target{const_cast<void*>(leaf.elements)};
    }
    return targets_;
  }

  next_new_tensor_ = 0;
  strided_.clear();
  tied_.clear();
  device_results_.clear();
  targets_.assign(outcome.rows.size(), {});
  links_.assign(1 + outcome.rows.size(), {});
  if (outcome.terms.in_place) {
    links_[0].dict = &request.output;
  } else if (outcome.top_level != 0) {
    links_[0].fresh = &DictStorage::create(request.output, outcome.top_level);
  }
  for (const std::uint32_t cell : outcome.order) {
    const Row& row = outcome.rows[cell];
    links_[cell + 1].value = &place(cell, row);
    if (row.counts.contributors == 0) continue;
    if (row.form().category() == Category::number) {
      targets_[cell] = build_number(cell, row);
    } else if (row.form().category() == Category::tensor) {
      targets_[cell] = build_tensor(cell, row);
    } else if (row.form().category() == Category::tied) {
      tied_.push_back(cell);
    } else {
      build_container(cell, row);
    }
  }
  return targets_;
}

void ResultBuilder::build_container(std::uint32_t cell, const Row& row) {
  const Form& form = row.form();
  Link& link = links_[cell + 1];
  const bool exists = request_->outcome.terms.in_place && own(cell) != nullptr && own(cell)->form().is_value();
  if (form.category() == Category::list) {
    if (form.extent != row.children) throw_corrupt("a list has not the length announced");
    if (!exists) store(*link.value, form, List(form.extent));
    link.list = &link.value->as<List>();
    return;
  }
  if (!exists) store(*link.value, form, Dict());
  link.dict = &link.value->as<Dict>();
  if (!exists && row.children != 0) link.fresh = &DictStorage::create(*link.dict, row.children);
}

Target ResultBuilder::build_tensor(std::uint32_t cell, const Row& row) {
  const Form& form = row.form();
  const bool keeps = keeps_storage(cell);
  if (form.extent == 0 || !row.is_device_job(request_->device_jobs))
    return {keeps ? use_own_tensor(cell) : store_tensor(cell, row, std::move(new_tensors_[next_new_tensor_++]))};
  const TensorJob job = request_->outcome.job_of(cell);
  const bool contributes = own(cell) != nullptr && request_->leaves.contributes(*own(cell));
  const Tensor* given = contributes || keeps ? &own(cell)->value->as<Tensor>() : nullptr;
  Value& value = *links_[cell + 1].value;
  if (!keeps) store(value, form, Tensor::empty(job.recipe.output, {0}));
  device_results_.add_job({job, given, contributes, keeps ? nullptr : &value.as<Tensor>(), &form.shape});
  return {};
}

/// Gives the place on the host from which the result gets into this rank's tensor.
std::byte* ResultBuilder::use_own_tensor(std::uint32_t cell) {
  const auto& tensor = own(cell)->value->as<Tensor>();
  auto* elements = static_cast<std::byte*>(const_cast<void*>(own(cell)->elements));
  if (!tensor.device().is_host()) {
    device_results_.write_back_later(elements, tensor);
  } else if (!tensor.is_contiguous()) {
    strided_.emplace_back(elements, &tensor);
  }
  return elements;
}

/// A result belongs where this rank's value is. Without one, it goes to the device if any rank's is on one.
std::byte* ResultBuilder::store_tensor(std::uint32_t cell, const Row& row, Tensor tensor) {
  std::byte* const elements = data_of(tensor);
  Value& value = *links_[cell + 1].value;
  store(value, row.form(), std::move(tensor));
  if (!row.on_device) return elements;
  const bool holds = own(cell) != nullptr && own(cell)->form().has_elements();
  if (holds ? own(cell)->form().is_on_device() : request_->queue != nullptr) device_results_.upload_later(value);
  return elements;
}

void ResultBuilder::finish() {
  if (way_ != Way::built) return;
  const Outcome& outcome = request_->outcome;
  for (const auto& [packed, tensor] : strided_) unpack(packed, *tensor);
  if (request_->queue != nullptr) device_results_.finish(*request_->queue);
  for (const std::uint32_t cell : tied_) {
    const Row& row = outcome.rows[cell];
    Value& value = *links_[cell + 1].value;
    if (bare(value).kind() != Value::Kind::tensor) store(value, row.form(), bare(*links_[row.source + 1].value));
  }
  if (outcome.is_repeated && !outcome.terms.in_place && !outcome.any_on_device && outcome.top_level != 0 &&
      outcome.bytes <= kMostRecycledBytes)
    make_recyclable();
}

void ResultBuilder::make_recyclable() {
  Outcome& outcome = request_->outcome;
  if (!outcome.shelf) outcome.shelf = std::make_shared<Skeleton::Shelf>();
  Skeleton& skeleton = Skeleton::attach(request_->output, outcome.shelf);
  skeleton.targets = targets_;
  for (const std::uint32_t cell : outcome.order) skeleton.add(*links_[cell + 1].value);
}

}  // namespace dictcomm::detail
