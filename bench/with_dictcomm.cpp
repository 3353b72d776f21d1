#include <dictcomm/dictcomm.hpp>

#include <array>
#include <optional>
#include <utility>

#include "bench/contender.hpp"

namespace dictcomm::bench {
namespace {

constexpr std::string_view kTorchTag = "torch";

// The storage is a std::vector, as it is for the other contenders.
Dict make_dict(const Layout& layout) {
  Dict dict;
  for (const Field& field : layout) {
    if (field.is_bf16) {
      const auto owner = std::make_shared<std::vector<std::uint16_t>>(field.elements());
      dict[field.name] = Tensor::view(owner->data(), DType::bf16, field.shape, {}, {}, owner);
      continue;
    }
    Value& slot = field.image ? dict[*field.image][field.name] : dict[field.name];
    slot = field.integer ? Tensor::from(std::vector<std::int64_t>(field.elements()), field.shape)
                         : Tensor::from(std::vector<float>(field.elements()), field.shape);
    if (field.is_tagged) slot = Value::tagged(kTorchTag, slot);
  }
  return dict;
}

// Empty if the dtype or the shape is not the field's.
std::span<std::byte> data_of(const Dict& dict, const Field& field) {
  const auto& tensor = (field.image ? dict.at(*field.image).at(field.name) : dict.at(field.name)).as<Tensor>();
  if (tensor.dtype() != (field.integer   ? DType::i64
                         : field.is_bf16 ? DType::bf16
                                         : DType::f32) ||
      tensor.shape() != Shape(field.shape))
    return {};
  return {static_cast<std::byte*>(tensor.raw_data()), field.bytes()};
}

class ReduceLosses final : public Contender {
 public:
  ReduceLosses(Communicator& comm, Losses losses) : comm_(comm), losses_(std::move(losses)) {}

  void prepare(int step) override {
    entries_ = &losses_.entries(comm_.rank(), step);
    input_ = &inputs_[is(Mode::in_turn) ? step % Losses::kLayouts : 0];
    if (is(Mode::weighted))
      options_ = {
          .op = Op::mean, .weight = loss_weight(comm_.rank(), step), .rules = {{(*entries_)[0].first, Op::sum}}};
    if (!is(Mode::rebuilt)) build();
  }

  void call() override {
    if (is(Mode::rebuilt)) build();
    result_.reset();
    result_.emplace(comm_.all_reduce(*input_, options_));
  }

  std::size_t count_wrong(int step) override {
    if (!result_) return 1;
    const Reduced& result = *result_;
    std::size_t size = 0;
    for (const auto& [key, value] : result.values) size += is(Mode::nested) ? value.as<Dict>().size() : 1;
    int index = 0;
    return losses_.count_wrong(comm_.size(), step, size, [&](const std::string& key, const LossSum& sum) {
      const int group = index++ / kGroupSize;
      const Value& value = is(Mode::nested) ? result.values.at(group).at(key) : result.values.at(key);
      return value.as<double>() == sum.value && value.tag() == (is(Mode::tagged) ? kTorchTag : "") &&
             result.count(is(Mode::nested) ? Path{group, key} : Path(key)) == sum.holders;
    });
  }

 private:
  using Mode = Losses::Mode;
  static constexpr int kGroupSize = 8;

  bool is(Mode mode) const { return losses_.mode() == mode; }

  void build() {
    Dict& input = *input_;
    if (is(Mode::ragged) || is(Mode::rebuilt) || is(Mode::new_keys)) input = Dict();
    int index = 0;
    for (const auto& [key, value] : *entries_) {
      if (is(Mode::nested)) {
        input[index++ / kGroupSize][key] = value;
      } else if (is(Mode::tagged)) {
        input[key] = Value::tagged(kTorchTag, Tensor::from({static_cast<float>(value)}, Shape()));
      } else {
        input[key] = value;
      }
    }
  }

  Communicator& comm_;
  Losses losses_;
  const Losses::Entries* entries_ = nullptr;
  std::array<Dict, Losses::kLayouts> inputs_;
  Dict* input_ = nullptr;
  ReduceOptions options_;
  std::optional<Reduced> result_;
};

class Gather final : public Contender {
 public:
  Gather(Communicator& comm, const LayoutOfRank& layout)
      : comm_(comm), layouts_(layouts_of_all(comm.size(), layout)), input_(make_dict(layouts_[comm.rank()])) {}

  void prepare(int step) override {
    for (const Field& field : layouts_[comm_.rank()]) fill(field, comm_.rank(), step, data_of(input_, field));
  }

  void call() override {
    result_.clear();
    result_ = comm_.all_gather(input_);
  }

  std::size_t count_wrong(int step) override {
    std::size_t wrong = 0;
    for (int rank = 0; rank < comm_.size(); ++rank) {
      const Dict& dict = result_.at(rank);
      wrong += dict.size() != top_level_keys(layouts_[rank]);
      for (const Field& field : layouts_[rank]) wrong += bench::count_wrong(field, rank, step, data_of(dict, field));
    }
    return wrong;
  }

 private:
  Communicator& comm_;
  std::vector<Layout> layouts_;
  Dict input_;
  std::vector<Dict> result_;
};

class Parts final : public Contender {
 public:
  Parts(Communicator& comm, Field field, bool is_scatter)
      : comm_(comm), field_(std::move(field)), is_scatter_(is_scatter) {
    for (int to = 0; to < comm.size() && (!is_scatter || comm.rank() == 0); ++to) parts_.push_back(make_dict({field_}));
  }

  void prepare(int step) override {
    for (int to = 0; to < std::ssize(parts_); ++to)
      fill(field_, comm_.rank() * comm_.size() + to, step, data_of(parts_[to], field_));
  }

  void call() override {
    result_.clear();
    is_scatter_ ? result_.push_back(comm_.scatter(parts_, 0)) : void(result_ = comm_.all_to_all(parts_));
  }

  std::size_t count_wrong(int step) override {
    std::size_t wrong = 0;
    for (int from = 0; from < (is_scatter_ ? 1 : comm_.size()); ++from)
      wrong += bench::count_wrong(field_, from * comm_.size() + comm_.rank(), step, data_of(result_.at(from), field_));
    return wrong;
  }

 private:
  Communicator& comm_;
  Field field_;
  bool is_scatter_;
  std::vector<Dict> parts_, result_;
};

class Grads final : public Contender {
 public:
  Grads(Communicator& comm, Layout layout) : comm_(comm), layout_(std::move(layout)), grads_(make_dict(layout_)) {}

  void prepare(int step) override {
    for (const Field& field : layout_) fill(field, comm_.rank(), step, data_of(grads_, field));
  }

  void call() override { comm_.all_reduce_in_place(grads_); }

  std::size_t count_wrong(int step) override {
    std::size_t wrong = 0;
    for (const Field& field : layout_) wrong += count_wrong_sums(field, comm_.size(), step, data_of(grads_, field));
    return wrong;
  }

 private:
  Communicator& comm_;
  Layout layout_;
  Dict grads_;
};

}  // namespace

ContenderPtr dictcomm_losses(Communicator& comm, const Losses& losses) {
  return std::make_unique<ReduceLosses>(comm, losses);
}
ContenderPtr dictcomm_gather(Communicator& comm, const LayoutOfRank& layout) {
  return std::make_unique<Gather>(comm, layout);
}
ContenderPtr dictcomm_parts(Communicator& comm, const Field& field, bool is_scatter) {
  return std::make_unique<Parts>(comm, field, is_scatter);
}
ContenderPtr dictcomm_grads(Communicator& comm, const Layout& layout) { return std::make_unique<Grads>(comm, layout); }

}  // namespace dictcomm::bench
