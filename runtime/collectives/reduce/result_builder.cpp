#include "runtime/collectives/reduce/result_builder.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "serialization/tensor_access.hpp"
#include "serialization/value_access.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::uint32_t kIntegerDTypes = (2U << static_cast<int>(DType::i64)) - 1;

/// Stores a value under the form's tags.
void store(Value& target, const Form& form, Value value) {
  for (auto tag = form.tags.rbegin(); tag != form.tags.rend(); ++tag) value = Value::tagged(*tag, std::move(value));
  target = std::move(value);
}

DType result_dtype(Op op, std::uint32_t dtypes) {
  if (op >= Op::any) return DType::boolean;
  const DType dtype = promote(dtypes);
  if (!is_integral(dtype) || op == Op::min || op == Op::max) return dtype;
  return op == Op::mean ? DType::f64 : DType::i64;
}

bool fits_all(std::uint32_t dtypes, Int128 value) {
  for (; dtypes != 0; dtypes &= dtypes - 1) {
    if (!fits(static_cast<DType>(std::countr_zero(dtypes)), value)) return false;
  }
  return true;
}

}  // namespace

bool mixes_floats_into_integers(const Cell& cell) {
  return (cell.facts.tensor_dtypes & kIntegerDTypes) != 0 && (cell.facts.dtypes & ~kIntegerDTypes) != 0 &&
         cell.slot->form.op() < Op::any;
}

void ResultBuilder::prepare(const Request& request) {
  request_ = &request;
  const Tally& tally = request.tally;
  links_.assign(tally.size(), {});
  for (const Held& held : request.held) {
    if (held.role != Role::rule) links_[held.slot->node->cell].held = &held;
  }
  new_tensors_.clear();
  for (const std::uint32_t position : tally.order()) {
    const Cell& cell = tally.cell(position);
    const Form& form = cell.slot->form;
    if (form.category() != Category::tensor || cell.facts.count == 0 || keeps_storage(links_[position]) ||
        (form.extent != 0 && is_device_job(cell, request.device_jobs)))
      continue;
    new_tensors_.push_back(Tensor::empty(recipe_of(cell, request.in_place).output, form.shape));
  }
}

bool ResultBuilder::build(Dict& output, Ledger& ledger, Findings& findings) {
  const Request& request = *request_;
  const Tally& tally = request.tally;
  next_new_tensor_ = 0;
  jobs_.clear();
  strided_.clear();
  tied_.clear();
  device_results_.clear();
  if (request.in_place) {
    links_[0].dict = &output;
  } else if (tally.cell(0).children != 0) {
    links_[0].fresh = &DictStorage::create(output, tally.cell(0).children);
  }

  bool finite = true;
  Ledger::Row* row = ledger.make_rows(tally.order().size());
  for (const std::uint32_t position : tally.order()) {
    const Cell& cell = tally.cell(position);
    const Form& form = cell.slot->form;
    const auto count = static_cast<int>(cell.facts.count);
    const bool is_mean = form.op() == Op::mean && count != 0;
    const double weight = is_mean ? tally.weight(cell) : count;
    Link& link = links_[position];
    link.value = &place(cell, link);
    link.row = row - ledger.rows.data();
    *row++ = {cell.node, count, weight};
    if (count == 0) continue;
    if (form.category() == Category::number) {
      finite &= build_number(cell, link, weight, findings);
    } else if (form.category() == Category::tensor) {
      build_tensor(cell, link, is_mean ? weight : 1);
    } else if (form.category() == Category::tied) {
      tied_.push_back(&cell);
    } else {
      build_container(cell, link);
    }
  }
  host_jobs_ = jobs_.size();
  if (request.queue != nullptr) device_results_.append_jobs(*request.queue, jobs_);
  return finite;
}

inline Value& ResultBuilder::place(const Cell& cell, const Link& link) {
  const Key& key = cell.node->key;
  const Link& parent = links_[cell.node->parent->cell];
  if (parent.fresh != nullptr) return parent.fresh->append(key);
  if (request_->in_place && link.held != nullptr) return const_cast<Value&>(*link.held->value);
  if (parent.dict != nullptr) return (*parent.dict)[key];
  if (parent.list == nullptr || !key.is_integer() || static_cast<std::uint64_t>(key.integer()) >= parent.list->size()) {
    throw_corrupt("a key has no place in its parent");
  }
  return (*parent.list)[key.integer()];
}

void ResultBuilder::build_container(const Cell& cell, Link& link) {
  const Form& form = cell.slot->form;
  const bool exists = request_->in_place && link.held != nullptr && link.held->slot->form.category() != Category::null;
  if (form.category() == Category::list) {
    if (form.extent != cell.children) throw_corrupt("a list has not the length announced");
    if (!exists) store(*link.value, form, List(form.extent));
    link.list = &link.value->as<List>();
    return;
  }
  if (!exists) store(*link.value, form, Dict());
  link.dict = &link.value->as<Dict>();
  if (!exists && cell.children != 0) link.fresh = &DictStorage::create(*link.dict, cell.children);
}

inline bool ResultBuilder::adds_zero(const Cell& cell) const {
  return request_->absent_is_zero &&
         cell.facts.holders - cell.facts.skipped != static_cast<std::uint32_t>(request_->active_ranks);
}

inline bool ResultBuilder::keeps_storage(const Link& link) const {
  return request_->in_place && link.held != nullptr && (link.held->slot->form.head.flags & Form::kTensor) != 0;
}

inline Total ResultBuilder::total_of(const Cell& cell, double denominator) const {
  const Op op = cell.slot->form.op();
  if (op >= Op::any || ((cell.facts.dtypes & ~kIntegerDTypes) == 0 && (cell.facts.flags & Facts::kWeighted) == 0)) {
    const Int128 exact = adds_zero(cell) ? combine(op, cell.facts.exact, Int128{0}) : cell.facts.exact;
    return op == Op::mean ? Total{false, {0, divide(exact, denominator)}} : Total{true, {exact, 0}};
  }
  const double real = adds_zero(cell) ? combine(op, Tally::real(cell), 0.0) : Tally::real(cell);
  return {false, {0, op == Op::mean ? real / denominator : real}};
}

inline bool ResultBuilder::build_number(const Cell& cell, const Link& link, double denominator, Findings& findings) {
  const Form& form = cell.slot->form;
  const Facts& facts = cell.facts;
  const Total total = total_of(cell, denominator);
  const bool finite = std::isfinite(total.value.real);
  if (const Held* held = link.held; !finite && held != nullptr && held->role == Role::counts &&
                                    held->elements != nullptr &&
                                    !all_finite(held->slot->form.dtype(), held->elements, 1)) {
    findings.non_finite_sources.emplace(cell.node->cell, request_->rank);
  }
  if (!total.is_exact && facts.tensor_dtypes == 0 && form.tags.empty()) {
    *link.value = narrow<double>(total.value.real);
    return finite;
  }

  const DType dtype = result_dtype(form.op(), facts.dtypes);
  // In place, all ranks check against every rank's dtype, so that they fail together.
  const std::uint32_t must_fit = 1U << static_cast<int>(dtype) | (request_->in_place ? facts.tensor_dtypes : 0);
  if (total.is_exact && !fits_all(must_fit, total.value.exact)) {
    findings.overflows.insert(cell.node->cell);
  } else if (keeps_storage(link)) {
    const auto& tensor = link.value->as<Tensor>();
    auto* element = static_cast<std::byte*>(const_cast<void*>(link.held->elements));
    write_total(total, tensor.dtype(), element);
    if (!tensor.device().is_host()) device_results_.write_back_later(element, tensor);
  } else if (facts.tensor_dtypes != 0) {
    // A key added in place gets the dtype that its holders keep, where they have but one.
    const bool as_held = request_->in_place && std::has_single_bit(facts.dtypes);
    Tensor tensor = Tensor::empty(as_held ? form.dtype() : dtype, std::vector<std::int64_t>(facts.dimensions, 1));
    write_total(total, tensor.dtype(), tensor.raw_data());
    store_tensor(cell, link, std::move(tensor));
  } else if (total.is_exact) {
    store(
        *link.value, form,
        dtype == DType::boolean ? Value(total.value.exact != 0) : Value(static_cast<std::int64_t>(total.value.exact)));
  } else {
    store(*link.value, form, narrow<double>(total.value.real));
  }
  return finite;
}

void ResultBuilder::build_tensor(const Cell& cell, const Link& link, double denominator) {
  const Form& form = cell.slot->form;
  const Recipe recipe = recipe_of(cell, request_->in_place);
  const bool contributes =
      link.held != nullptr && link.held->role == Role::counts && link.held->slot->form.has_elements();
  TensorJob job{cell.node->cell, recipe, &kernels_for(recipe), form.extent, nullptr, denominator, adds_zero(cell),
                nullptr,         nullptr};
  if (form.extent != 0 && is_device_job(cell, request_->device_jobs)) {
    const bool keeps = keeps_storage(link);
    const Tensor* own = contributes || keeps ? &link.held->value->as<Tensor>() : nullptr;
    if (!keeps) store(*link.value, form, Tensor::empty(recipe.output, {0}));
    return device_results_.add_job({job, own, contributes, keeps ? nullptr : &link.value->as<Tensor>(), &form.shape});
  }
  if (contributes) job.input = static_cast<const std::byte*>(link.held->elements);
  if (keeps_storage(link)) {
    const auto& tensor = link.value->as<Tensor>();
    job.output = static_cast<std::byte*>(const_cast<void*>(link.held->elements));
    if (!tensor.device().is_host()) {
      device_results_.write_back_later(job.output, tensor);
    } else if (!tensor.is_contiguous()) {
      strided_.emplace_back(job.output, &tensor);
    }
  } else {
    Tensor tensor = std::move(new_tensors_[next_new_tensor_++]);
    job.output = data_of(tensor);
    store_tensor(cell, link, std::move(tensor));
  }
  if (form.extent != 0) jobs_.push_back(job);
}

/// A result belongs where this rank's value is. Without one, it goes to the device if any rank's is on one.
void ResultBuilder::store_tensor(const Cell& cell, const Link& link, Tensor tensor) {
  store(*link.value, cell.slot->form, std::move(tensor));
  const bool holds = link.held != nullptr && link.held->slot->form.has_elements();
  if (holds ? link.held->slot->form.is_on_device()
            : (cell.facts.flags & Facts::kOnDevice) != 0 && request_->queue != nullptr) {
    device_results_.upload_later(*link.value);
  }
}

void ResultBuilder::finish(const Tally& tally, Ledger& ledger, const Findings& findings) {
  for (const auto& [packed, tensor] : strided_) unpack(packed, *tensor);
  if (request_->queue != nullptr) device_results_.finish(*request_->queue);
  const auto add_sources = [&](std::uint32_t from, const KeyNode* node) {
    const auto& sources = findings.non_finite_sources;
    for (auto source = sources.lower_bound({from, 0}); source != sources.end() && source->first == from; ++source) {
      ledger.non_finite_sources.emplace_back(node, source->second);
    }
  };
  if (tied_.empty() && findings.non_finite_sources.empty()) return;

  std::unordered_map<std::uint64_t, std::uint32_t> by_hash;
  for (const std::uint32_t position : tally.order()) {
    add_sources(position, tally.cell(position).node);
    if (!tied_.empty()) by_hash.emplace(tally.cell(position).node->hash, position);
  }
  for (const Cell* cell : tied_) {
    const auto target = by_hash.find(cell->slot->form.extent);
    if (target == by_hash.end()) throw_corrupt("a key is tied to one that no rank has");
    const std::uint32_t position = target->second;
    const Link& reduced = links_[position];
    const Link& link = links_[cell->node->cell];
    ledger.rows[link.row] = {cell->node, ledger.rows[reduced.row].count, ledger.rows[reduced.row].weight};
    add_sources(position, cell->node);
    if (bare(*link.value).kind() != Value::Kind::tensor) store(*link.value, cell->slot->form, bare(*reduced.value));
  }
  std::sort(ledger.non_finite_sources.begin(), ledger.non_finite_sources.end());
}

}  // namespace dictcomm::detail
