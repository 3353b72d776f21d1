#include <dictcomm/dictcomm.hpp>

#include <optional>
#include <utility>

#include "bench/contender.hpp"

namespace dictcomm::bench {
namespace {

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
    if (losses_.mode() != Losses::Mode::rebuilt) build();
  }

  void call() override {
    if (losses_.mode() == Losses::Mode::rebuilt) build();
    result_.reset();
    result_.emplace(comm_.all_reduce(input_));
  }

  std::size_t count_wrong(int step) override {
    if (!result_) return 1;
    const Reduced& result = *result_;
    return losses_.count_wrong(
        comm_.size(), step, result.values.size(), [&](const std::string& key, const LossSum& sum) {
          return result.values.at(key).as<double>() == sum.value && result.count(key) == sum.holders;
        });
  }

 private:
  void build() {
    if (losses_.mode() != Losses::Mode::kept) input_ = Dict();
    for (const auto& [key, value] : *entries_) input_[key] = value;
  }

  Communicator& comm_;
  Losses losses_;
  const Losses::Entries* entries_ = nullptr;
  Dict input_;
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
ContenderPtr dictcomm_grads(Communicator& comm, const Layout& layout) { return std::make_unique<Grads>(comm, layout); }

}  // namespace dictcomm::bench
