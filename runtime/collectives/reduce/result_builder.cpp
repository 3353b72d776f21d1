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
  const bool takes_real = (dtype == DType::f64 || dtype == DType::f32) && !is_exact(row);
  return {const_cast<void*>(element), dtype, static_cast<std::uint8_t>(takes_real ? item_size(dtype) : 0)};
}

inline Target real_at(const Value& value) {
  return {const_cast<std::int64_t*>(&ValueAccess::bits(value)), DType::f64, sizeof(double)};
}

}  // namespace

inline const Leaf* ResultBuilder::own(std::uint32_t field) const { return request_->leaves.at(field); }

inline bool ResultBuilder::keeps_storage(std::uint32_t field) const {
  return request_->outcome.terms.in_place && own(field) != nullptr && own(field)->form().is_tensor();
}

void ResultBuilder::prepare(const Request& request) {
  request_ = &request;
  Outcome& outcome = request.outcome;
  if (outcome.shelf && outcome.shelf->take(request.output)) {
    outcome.builds = 0;
    way_ = Way::recycled;
    return;
  }
  const bool is_plain = outcome.is_all_storage && request.leaves.scattered.empty();
  way_ = is_plain && !outcome.any_on_device ? Way::own_storage : Way::built;
  new_tensors_.clear();
  if (way_ != Way::built || request.plan.tensors_end == request.plan.numbers) return;
  for (const std::uint32_t field : outcome.order) {
    const Row& row = outcome.rows[field];
    if (row.form().category() != Category::tensor || row.counts.contributors == 0 || keeps_storage(field) ||
        (row.form().extent != 0 && row.is_device_job(request.device_jobs)))
      continue;
    new_tensors_.push_back(Tensor::empty(outcome.recipe_of(row).output, row.form().shape));
  }
}

inline Value& ResultBuilder::place(std::uint32_t field, const Row& row) {
  const Key& key = row.slot->node->key;
  const Link& parent = links_[request_->plan.fields[field].parent + 1];  // which wraps round at the top
  if (parent.fresh != nullptr) return parent.fresh->append(key);
  if (request_->outcome.terms.in_place && own(field) != nullptr) return const_cast<Value&>(*own(field)->value);
  if (parent.dict != nullptr) return (*parent.dict)[key];
  if (parent.list == nullptr || !key.is_integer() || static_cast<std::uint64_t>(key.integer()) >= parent.list->size()) {
    throw_corrupt("a key has no place in its parent");
  }
  return (*parent.list)[key.integer()];
}

inline Target ResultBuilder::build_number(std::uint32_t field, const Row& row) {
  const Form& form = row.form();
  Value& value = *links_[field + 1].value;
  if (row.given.is_real) return real_at(value = 0.0);
  if (keeps_storage(field)) return number_at(use_own_tensor(field), own(field)->form().dtype(), row);
  DType dtype = result_dtype(form.op(), row.given.dtypes);
  if (row.given.tensor_dtypes != 0) {
    // A key added in place gets the dtype that its holders keep, where they have but one.
    if (request_->outcome.terms.in_place && std::has_single_bit(row.given.dtypes)) dtype = form.dtype();
    Tensor tensor = Tensor::empty(dtype, std::vector<std::int64_t>(row.given.dimensions, 1));
    return number_at(store_tensor(field, row, std::move(tensor)), dtype, row);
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
  targets_.resize(outcome.rows.size());
  if (outcome.order.size() != outcome.rows.size()) std::ranges::fill(targets_, Target());
  if (way_ == Way::own_storage) {
    for (std::size_t i = 0; i < request.leaves.all.size(); ++i) {
      const Leaf& leaf = request.leaves.all[i];
      const std::uint32_t field = request.leaves.fields[i];
      targets_[field] = field < request.plan.numbers
                            ? number_at(leaf.elements, leaf.form().dtype(), outcome.rows[field])
                            : Target{const_cast<void*>(leaf.elements)};
    }
    return targets_;
  }

  next_new_tensor_ = 0;
  strided_.clear();
  tied_.clear();
  device_results_.clear();
  links_.resize(1 + outcome.rows.size());
  links_[0] = {.dict = &request.output};
  std::optional<DictStorage::Filler> top;
  if (!outcome.terms.in_place && outcome.top_level != 0) top.emplace(request.output, outcome.top_level);
  const Row* const rows = outcome.rows.data();
  const Plan::Field* const fields = request.plan.fields.data();
  Link* const links = links_.data() + 1;
  Target* const targets = targets_.data();
  for (const std::uint32_t field : outcome.order) {
    const Row& row = rows[field];
    const auto key = [&row] { return row.slot->node->key; };
    if (!top || fields[field].parent != Plan::kNone) {
      targets[field] = build_field(field, place(field, row));
    } else if (row.given.is_real && row.counts.contributors != 0) {
      links[field] = {.value = &top->append(key, 0.0)};
      targets[field] = real_at(*links[field].value);
    } else {
      targets[field] = build_field(field, top->append(key));
    }
  }
  return targets_;
}

Target ResultBuilder::build_field(std::uint32_t field, Value& value) {
  const Row& row = request_->outcome.rows[field];
  links_[field + 1] = {.value = &value};
  if (row.counts.contributors == 0) return {};
  if (row.form().category() == Category::number) return build_number(field, row);
  if (row.form().category() == Category::tensor) return build_tensor(field, row);
  if (row.form().category() == Category::tied) {
    tied_.push_back(field);
  } else {
    build_container(field, row);
  }
  return {};
}

void ResultBuilder::build_container(std::uint32_t field, const Row& row) {
  const Form& form = row.form();
  Link& link = links_[field + 1];
  const bool exists = request_->outcome.terms.in_place && own(field) != nullptr && own(field)->form().is_value();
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

Target ResultBuilder::build_tensor(std::uint32_t field, const Row& row) {
  const Form& form = row.form();
  const bool keeps = keeps_storage(field);
  if (form.extent == 0 || !row.is_device_job(request_->device_jobs))
    return {keeps ? use_own_tensor(field) : store_tensor(field, row, std::move(new_tensors_[next_new_tensor_++]))};
  const TensorJob job = request_->outcome.job_of(field);
  const bool contributes = own(field) != nullptr && request_->leaves.contributes(*own(field));
  const Tensor* given = contributes || keeps ? &own(field)->value->as<Tensor>() : nullptr;
  Value& value = *links_[field + 1].value;
  if (!keeps) store(value, form, Tensor::empty(job.recipe.output, {0}));
  device_results_.add_job({job, given, contributes, keeps ? nullptr : &value.as<Tensor>(), &form.shape});
  return {};
}

/// Gives the place on the host from which the result gets into this rank's tensor.
std::byte* ResultBuilder::use_own_tensor(std::uint32_t field) {
  const auto& tensor = own(field)->value->as<Tensor>();
  auto* elements = static_cast<std::byte*>(const_cast<void*>(own(field)->elements));
  if (!tensor.device().is_host()) {
    device_results_.write_back_later(elements, tensor);
  } else if (!tensor.is_contiguous()) {
    strided_.emplace_back(elements, &tensor);
  }
  return elements;
}

/// A result belongs where this rank's value is. Without one, it goes to the device if any rank's is on one.
std::byte* ResultBuilder::store_tensor(std::uint32_t field, const Row& row, Tensor tensor) {
  std::byte* const elements = data_of(tensor);
  Value& value = *links_[field + 1].value;
  store(value, row.form(), std::move(tensor));
  if (!row.given.on_device) return elements;
  const bool holds = own(field) != nullptr && own(field)->form().has_elements();
  if (holds ? own(field)->form().is_on_device() : request_->queue != nullptr) device_results_.upload_later(value);
  return elements;
}

void ResultBuilder::finish() {
  if (way_ != Way::built) return;
  const Outcome& outcome = request_->outcome;
  for (const auto& [packed, tensor] : strided_) unpack(packed, *tensor);
  if (request_->queue != nullptr) device_results_.finish(*request_->queue, request_->is_stream_ordered);
  for (const std::uint32_t field : tied_) {
    const Row& row = outcome.rows[field];
    Value& value = *links_[field + 1].value;
    if (bare(value).kind() != Value::Kind::tensor) store(value, row.form(), bare(*links_[row.source + 1].value));
  }
  if (outcome.is_repeated && !outcome.terms.in_place && !outcome.any_on_device && outcome.top_level != 0 &&
      outcome.bytes <= kMostRecycledBytes)
    make_recyclable();
}

void ResultBuilder::make_recyclable() {
  Outcome& outcome = request_->outcome;
  // Results that never come back, as when their tensors are kept, are offered more and more rarely.
  if (!std::has_single_bit(++outcome.builds)) return;
  if (!outcome.shelf) outcome.shelf = std::make_shared<Skeleton::Shelf>();
  Skeleton& skeleton = Skeleton::attach(request_->output, outcome.shelf);
  skeleton.targets = targets_;
  for (const std::uint32_t field : outcome.order) skeleton.add(*links_[field + 1].value);
}

}  // namespace dictcomm::detail
