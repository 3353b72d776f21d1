// Data-parallel training of a tiny detector on generated readings. One head says whether there is an object, and
// another says where. A batch without objects has no position loss and no gradient for the second head, so the ranks'
// dicts differ from step to step. With --device, the losses, gradients and predictions travel as CUDA tensors.
// With --kill, rank 0 dies in mid-training, and the others share its data and finish.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <dictcomm/dictcomm.hpp>

namespace dc = dictcomm;

namespace {

constexpr int kSteps = 300, kBatch = 4, kTestSamples = 1003, kFatalStep = 125;
constexpr float kLearningRate = 0.1F;
constexpr dc::Device kHost;

using Vector = std::array<float, 5>;

float dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0F); }

struct Sample {
  Vector readings;
  bool has_object;
  float position;
};

// Ids below kTestSamples are for evaluation, and the rest for training.
Sample load_sample(int id) {
  std::mt19937 random(id);
  std::normal_distribution<float> noise(0, 0.2F);
  const bool has_object = random() % 5 == 0;
  const float offset = has_object ? std::uniform_real_distribution<float>(-1, 1)(random) : 0;
  const float echo = has_object ? 1 : 0;
  return {{echo + noise(random), echo + noise(random), offset + noise(random), noise(random) - offset, 1},
          has_object,
          2 + offset};
}

struct Model {
  Vector classifier{}, locator{};

  float probability(const Sample& sample) const { return 1 / (1 + std::exp(-dot(classifier, sample.readings))); }
  float position(const Sample& sample) const { return dot(locator, sample.readings); }
};

// One head's loss and gradient, summed over the samples that it applies to.
struct Head {
  int samples = 0;
  double loss = 0;
  std::vector<float> gradient = std::vector<float>(Vector().size());

  void add(const Sample& sample, double sample_loss, float slope) {
    ++samples;
    loss += sample_loss;
    for (std::size_t i = 0; i < gradient.size(); ++i) gradient[i] += slope * sample.readings[i];
  }
  dc::Dict means(dc::Device device) const {
    std::vector<float> mean = gradient;
    for (float& element : mean) element /= static_cast<float>(samples);
    return {{"loss", dc::Tensor::from({loss / samples}).to(device)}, {"gradient", dc::Tensor::from(mean).to(device)}};
  }
};

void descend(Vector& weights, const dc::Value& head) {
  const dc::Tensor gradient = head.at("gradient").as<dc::Tensor>().to(kHost);
  for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= kLearningRate * gradient.data<float>()[i];
}

// A step has the same samples however many ranks are left to share them.
dc::Reduced mean_gradients(dc::Communicator& comm, dc::Device device, const Model& model, int step, int samples) {
  Head classes, positions;
  for (int i = samples * comm.rank() / comm.size(); i < samples * (comm.rank() + 1) / comm.size(); ++i) {
    const Sample sample = load_sample(kTestSamples + step * samples + i);
    const float p = model.probability(sample), miss = model.position(sample) - sample.position;
    classes.add(sample, -std::log(sample.has_object ? p : 1 - p), sample.has_object ? p - 1 : p);
    if (sample.has_object) positions.add(sample, miss * miss, 2 * miss);
  }

  dc::Dict heads{{"class", classes.means(device)}};
  if (positions.samples > 0) heads["position"] = positions.means(device);

  // Weighing each rank by its objects gives the mean over all the objects of this step.
  return comm.all_reduce(heads, {.op = dc::Op::mean,
                                 .weight = classes.samples,
                                 .rules = {{.key = "position", .weight = positions.samples}},
                                 .label = "train/" + std::to_string(step)});
}

void print_step(const dc::Communicator& comm, const dc::Reduced& mean, int step) {
  const auto loss = [&](const char* head) {
    return mean.values.contains(head) ? fmt::format("{:.4f}", mean.values.at(head).at("loss").as<double>()) : "-";
  };
  fmt::print("{:6} {:>12} {:>15} {:10} of {}\n", step, loss("class"), loss("position"),
             mean.count({"position", "loss"}), comm.size());
  std::fflush(stdout);
}

void train(dc::Communicator& comm, dc::Device device, Model& model, bool kills) {
  if (comm.rank() == 0) {
    fmt::print("Training on {} rank{}. Only a batch with an object has a position loss.\n\n", comm.size(),
               comm.size() == 1 ? "" : "s");
    fmt::print("  step   class loss   position loss   ranks with it\n");
  }
  const int samples = kBatch * comm.size();
  for (int step = 1; step <= kSteps;) {
    if (kills && step == kFatalStep && comm.original_rank() == 0) std::raise(SIGKILL);
    try {
      const dc::Reduced mean = mean_gradients(comm, device, model, step, samples);
      comm.commit();  // all survivors change the model, or none does
      descend(model.classifier, mean.values.at("class"));
      if (mean.values.contains("position")) descend(model.locator, mean.values.at("position"));
      if (comm.rank() == 0 && (step == 1 || step % 50 == 0)) print_step(comm, mean, step);
      ++step;
    } catch (const dc::Error& error) {
      if (error.code() != dc::Errc::peer_failed) throw;
      comm = comm.recover();
      if (comm.rank() == 0)
        fmt::print("\n{}\nFrom step {} on, {} of the ranks share the {} samples of each.\n\n", error.what(), step,
                   comm.size(), samples);
    }
  }
}

void evaluate(dc::Communicator& comm, dc::Device device, const Model& model) {
  // The shards grow with the rank, and nothing pads them.
  const auto shard_start = [&](std::int64_t rank) {
    return kTestSamples * rank * (rank + 1) / comm.size() / (comm.size() + 1);
  };
  std::vector<int> ids;
  std::vector<bool> correct;
  std::vector<float> misses;
  for (int id = shard_start(comm.rank()); id < shard_start(comm.rank() + 1); ++id) {
    const Sample sample = load_sample(id);
    ids.push_back(id);
    correct.push_back((model.probability(sample) > 0.5F) == sample.has_object);
    if (sample.has_object) misses.push_back(std::abs(model.position(sample) - sample.position));
  }

  const std::vector<dc::Dict> shards = comm.all_gather({{"id", dc::Tensor::from(ids).to(device)},
                                                        {"correct", dc::Tensor::from(correct).to(device)},
                                                        {"miss", dc::Tensor::from(misses).to(device)}},
                                                       {.label = "evaluate"});
  if (comm.rank() != 0) return;

  std::string sizes;
  for (const dc::Dict& shard : shards) {
    sizes += (sizes.empty() ? "" : " + ") + std::to_string(shard.at("id").as<dc::Tensor>().numel());
  }
  const dc::Dict all = dc::concat(shards);
  ids = all.at("id").as<dc::Tensor>().to_vector<int>();
  correct = all.at("correct").as<dc::Tensor>().to_vector<bool>();
  misses = all.at("miss").as<dc::Tensor>().to_vector<float>();
  fmt::print("\nEvaluation gathered {} predictions ({}) for {} different samples:\n", ids.size(), sizes,
             std::set(ids.begin(), ids.end()).size());
  fmt::print("accuracy {:.1f}%, and a mean position error of {:.3f} over {} objects.\n",
             100.0 * std::count(correct.begin(), correct.end(), true) / correct.size(),
             std::accumulate(misses.begin(), misses.end(), 0.0) / misses.size(), misses.size());
}

// The GPU that dictcomm picks for this rank, by its local rank or DICTCOMM_DEVICE.
dc::Device own_gpu(dc::Communicator& comm) {
  const dc::Dict placed = comm.broadcast({{"any", dc::Tensor::from({0})}}, 0, {.place = dc::Place::device});
  return placed.at("any").as<dc::Tensor>().device();
}

void print_paths(const dc::Communicator& comm, dc::Device device) {
  fmt::print("\nThe tensors of rank 0 were on cuda:{}.\n", device.index());
  const std::vector<std::string> paths = comm.stats().device_paths;
  for (std::size_t peer = 1; peer < paths.size(); ++peer) fmt::print("Its path to rank {} is {}.\n", peer, paths[peer]);
}

}  // namespace

int main(int argc, char** argv) try {
  std::set<std::string_view> flags(argv + 1, argv + argc);
  const bool on_gpu = flags.erase("--device") != 0, kills = flags.erase("--kill") != 0;
  if (!flags.empty()) {
    fmt::print(stderr, "usage: dictcomm_demo [--device] [--kill]\n");
    return 2;
  }
  auto comm = dc::Communicator::connect();
  const dc::Device device = on_gpu ? own_gpu(comm) : kHost;
  Model model;
  train(comm, device, model, kills);
  evaluate(comm, device, model);
  if (on_gpu && comm.rank() == 0) print_paths(comm, device);
} catch (const dc::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
