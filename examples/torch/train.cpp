// A data-parallel LibTorch trainer: dictcomm run -n 3 train_digits DIGITS.csv.gz [OUTPUT_FOLDER]
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <cstdio>
#include <deque>
#include <fstream>

#include <dictcomm/torch.hpp>

#include "digits.hpp"

namespace dc = dictcomm;

namespace {

constexpr int kTrainingImages = 1410;  // leaves a last batch of 2, so that some ranks get none of it
constexpr int kBatch = 64;             // over all ranks
constexpr int kEpochs = 5;

struct Net : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& images) { return output(hidden(images).tanh()); }
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(Digits::kPixels, 64));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(64, 10));
};

/// This rank's part of `ids`. The parts are uneven on purpose, 3:2:1 among three ranks, and rank 0's is the largest.
torch::Tensor shard(const torch::Tensor& ids, const dc::TorchCommunicator& comm) {
  const auto shares = [](std::int64_t ranks) { return ranks * (ranks + 1) / 2; };
  const auto start = [&](int rank) {
    return ids.size(0) - ids.size(0) * shares(comm.size() - rank) / shares(comm.size());
  };
  return ids.slice(0, start(comm.rank()), start(comm.rank() + 1));
}

/// Starts to average each gradient as soon as backward has it. Every rank must run the same graph.
class GradientAverager {
 public:
  GradientAverager(dc::TorchCommunicator& comm, const torch::nn::Module& net) : comm_(comm) {
    for (const auto& item : net.named_parameters()) {
      torch::autograd::impl::set_post_acc_grad_hooks(item.value(), std::make_unique<Hook>(*this, item.key()));
    }
  }

  /// Leaves on every rank the gradients of the mean loss over all ranks' samples.
  void backward(const torch::Tensor& mean_loss, std::int64_t samples) {
    samples_ = samples;
    mean_loss.backward();
    for (auto& future : futures_) future.get();
    futures_.clear();
    gradients_.clear();
  }

 private:
  struct Hook : torch::autograd::PostAccumulateGradHook {
    Hook(GradientAverager& owner, std::string key) : averager(owner), name(std::move(key)) {}
    void operator()(const torch::Tensor& parameter) override { averager.start(name, parameter.grad()); }
    GradientAverager& averager;
    std::string name;
  };

  void start(const std::string& name, const torch::Tensor& gradient) {
    gradients_.push_back({{name, dc::from_torch(gradient)}});
    futures_.push_back(comm_.all_reduce_in_place_async(gradients_.back(), {.op = dc::Op::mean, .weight = samples_}));
  }

  dc::TorchCommunicator& comm_;
  std::int64_t samples_ = 0;
  std::deque<dc::Dict> gradients_;  // each stays where it is until its future is ready
  std::vector<dc::Future<dc::Contributions>> futures_;
};

void log_metrics(dc::TorchCommunicator& comm, int step, const torch::Tensor& losses, const torch::Tensor& labels) {
  const torch::Tensor eights = losses.masked_select(labels == 8);
  dc::Dict metrics;
  if (losses.numel() > 0) metrics["loss"] = dc::from_torch(losses.mean());
  if (eights.numel() > 0) metrics["eights"] = dc::from_torch(eights.mean());
  const dc::Reduced mean = comm.all_reduce(metrics, {.op = dc::Op::mean,
                                                     .weight = losses.numel(),
                                                     .rules = {{.key = "eights", .weight = eights.numel()}},
                                                     .label = "step " + std::to_string(step)});
  if (comm.rank() != 0) return;
  std::printf("step %d:", step);
  for (const auto& [key, value] : mean.values) {
    std::printf(" %s %.7f (ranks: %d)", std::string(key.text()).c_str(), value.as<double>(), mean.count(key));
  }
  std::printf("\n");
}

void train(dc::TorchCommunicator& comm, Net& net, GradientAverager& averager, const Digits& digits) {
  torch::optim::SGD optimizer(net.parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
  int step = 0;
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    torch::manual_seed(1000 + epoch);  // the same order on every rank
    for (const torch::Tensor& batch : torch::randperm(kTrainingImages).split(kBatch)) {
      // A rank with no samples takes the step too, with weight 0. Had it joined, it would miss the update.
      const torch::Tensor ids = shard(batch, comm);
      const torch::Tensor labels = digits.labels.index_select(0, ids);
      const torch::Tensor logits = net.forward(digits.images.index_select(0, ids));
      const torch::Tensor losses = torch::cross_entropy_loss(logits, labels, {}, at::Reduction::None);
      optimizer.zero_grad();
      averager.backward(losses.mean(), ids.numel());
      optimizer.step();
      log_metrics(comm, step++, losses.detach(), labels);
    }
  }
}

/// On rank 0, a row for each held-out image, in the columns "id" and "digit".
dc::Dict predict(dc::TorchCommunicator& comm, Net& net, const Digits& digits) {
  const torch::NoGradGuard no_grad;
  std::vector<dc::Dict> parts;
  for (const torch::Tensor& ids : shard(torch::arange(kTrainingImages, Digits::kCount), comm).split(32)) {
    const torch::Tensor guesses = net.forward(digits.images.index_select(0, ids)).argmax(1);
    for (dc::Dict& part : comm.gather({{"id", dc::from_torch(ids)}, {"digit", dc::from_torch(guesses)}}, 0)) {
      parts.push_back(std::move(part));
    }
  }
  comm.join();  // a rank with fewer batches waits here, so no shard is padded and no image counts twice
  return dc::concat(parts);
}

void write_file(const std::string& path, std::string_view bytes) {
  if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush)) throw std::runtime_error("cannot write " + path);
}

void run(const std::string& digits_path, const std::string& output) {
  auto comm = dc::TorchCommunicator::connect();
  at::set_num_threads(1);  // the ranks share the cores
  const Digits digits = read_digits(digits_path);

  torch::manual_seed(comm.rank());
  Net net;
  comm.broadcast_in_place(net, 0);
  GradientAverager averager(comm, net);
  train(comm, net, averager, digits);
  const dc::Dict predictions = predict(comm, net, digits);

  if (!output.empty()) {
    const dc::Bytes weights = dc::encode(dc::parameters_of(net));
    write_file(output + "/weights." + std::to_string(comm.rank()),
               {reinterpret_cast<const char*>(weights.data()), weights.size()});
  }
  if (comm.rank() != 0) return;
  const torch::Tensor ids = dc::to_torch(predictions.at("id"));
  const torch::Tensor guesses = dc::to_torch(predictions.at("digit"));
  const int right = (guesses == digits.labels.index_select(0, ids)).sum().item<int>();
  std::printf("right: %d of %d\n", right, static_cast<int>(ids.numel()));
  if (output.empty()) return;
  std::string rows;
  for (int i = 0; i < ids.numel(); ++i) {
    rows += std::to_string(ids[i].item<int>()) + ',' + std::to_string(guesses[i].item<int>()) + '\n';
  }
  write_file(output + "/predictions.csv", rows);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 3) throw std::runtime_error("usage: train_digits DIGITS.csv.gz [OUTPUT_FOLDER]");
  run(argv[1], argc == 3 ? argv[2] : "");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
