// Runs on two ranks. It is one file because LibTorch's headers take most of the time to compile.
#include <dictcomm/dlpack.hpp>
#include <dictcomm/torch.hpp>

#include <ATen/DLConvertor.h>
#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>
#include <torch/nn/module.h>

#include "refusal.hpp"

// On purpose: `torch::` and `at::` must stay unambiguous.
using namespace dictcomm;  // NOLINT(google-build-using-namespace)

namespace {

using Floats = std::vector<float>;

TorchCommunicator* world = nullptr;

struct Connection : testing::Environment {
  void SetUp() override { world = new TorchCommunicator(TorchCommunicator::connect()); }
  void TearDown() override { delete world; }
};
const auto* const kConnection = testing::AddGlobalTestEnvironment(new Connection);

struct Net : torch::nn::Module {
  explicit Net(float value) {
    const auto head = register_module("head", std::make_shared<torch::nn::Module>());
    used = register_parameter("used", torch::full({2, 3}, value));
    rare = head->register_parameter("rare", torch::full({4}, value));
    register_parameter("bias", {}, false);
    steps = head->register_buffer("steps", torch::full({}, value, torch::kLong));
  }
  torch::Tensor used, rare, steps;
};

/// Stands in for LibTorch's CUDA back end: the current stream of device n has the handle `&handles[n]`.
struct FakeCuda : c10::impl::NoOpDeviceGuardImpl<at::kCUDA> {
  struct Asked {};
  FakeCuda() { c10::impl::registerDeviceGuard(at::kCUDA, this); }
  ~FakeCuda() override { c10::impl::registerDeviceGuard(at::kCUDA, real); }
  c10::Stream getStream(at::Device device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, device, 7);
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    if (throws) throw Asked();
    return &handles[stream.device_index()];
  }
  const c10::impl::DeviceGuardImplInterface* real = c10::impl::device_guard_impl_registry[static_cast<int>(at::kCUDA)];
  mutable int handles[4] = {};
  bool throws = false;
};

TEST(Torch, ViewsAliasBothWaysWithAnyStrides) {
  const torch::Tensor base = torch::arange(12.0).view({3, 4});
  for (const auto& tensor : {base, base.t(), base.slice(1, 1, 4, 2), base[1].expand({2, 4}), base[2][1]}) {
    const Tensor view = from_torch(tensor);
    const torch::Tensor packed = tensor.contiguous();
    EXPECT_EQ(view.raw_data(), tensor.data_ptr());
    EXPECT_EQ(view.to_vector<float>(), Floats(packed.data_ptr<float>(), packed.data_ptr<float>() + packed.numel()));
    EXPECT_EQ(to_torch(view).data_ptr(), tensor.data_ptr());
    EXPECT_EQ(to_torch(view).strides(), tensor.strides());
    EXPECT_TRUE(to_torch(view).equal(tensor));
  }
  EXPECT_EQ(to_torch(from_torch(torch::empty({0, 3}))).sizes(), at::IntArrayRef({0, 3}));
}

TEST(Torch, EveryDTypeMatchesTorchsOwnDLPack) {
  for (int i = 0; i < dictcomm::detail::kDTypeCount; ++i) {
    const Tensor ours = Tensor::empty(static_cast<DType>(i), {3});
    const torch::Tensor theirs = to_torch(ours);
    EXPECT_EQ(from_torch(theirs).dtype(), ours.dtype());
    EXPECT_EQ(from_dlpack(at::toDLPackVersioned(theirs)).dtype(), ours.dtype());
    EXPECT_EQ(at::fromDLPack(to_dlpack(ours).release()).scalar_type(), theirs.scalar_type());
    EXPECT_EQ(at::fromDLPackVersioned(to_dlpack_versioned(ours).release()).data_ptr(), ours.raw_data());
  }
  for (const auto type : {at::kHalf, at::kBFloat16, at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
    EXPECT_EQ(from_torch(torch::full({1}, -448.0).to(type)).to_vector<float>(), Floats{-448});
  }
}

TEST(Torch, MemoryLivesAsLongAsEitherSide) {
  float data[2] = {};
  bool freed = false;
  torch::Tensor source = torch::from_blob(data, {2}, [&](void*) { freed = true; });
  std::optional<Tensor> view = from_torch(source);
  source.set_data(torch::zeros({2}));
  source = to_torch(*view);
  view.reset();
  EXPECT_FALSE(freed);
  source.reset();
  EXPECT_TRUE(freed);
}

TEST(Torch, AWriteSparesALazyClonesSource) {
  const torch::Tensor source = torch::ones({2});
  from_torch(source._lazy_clone()).data<float>()[0] = 5;
  EXPECT_EQ(source.sum().item<float>(), 2);
}

TEST(Torch, RefusalsNameTheCause) {
  const torch::Tensor plain = torch::ones({2, 2});
  EXPECT_REFUSED(from_torch({}), "undefined");
  EXPECT_REFUSED(from_torch(plain.to_sparse()), "sparse");
  EXPECT_REFUSED(from_torch(plain.to_sparse_csr()), "sparse");
  EXPECT_REFUSED(from_torch(torch::quantize_per_tensor(plain, 0.1, 0, torch::kQInt8)), "quantized");
  EXPECT_REFUSED(from_torch(plain.to(torch::kMeta)), "meta");
  EXPECT_REFUSED(from_torch(plain.to(torch::kComplexFloat).conj()), "resolve_conj");
  EXPECT_REFUSED(from_torch(plain._neg_view()), "resolve_neg");
  EXPECT_REFUSED(from_torch(at::_nested_tensor_from_tensor_list({plain, plain})), "nested");
  EXPECT_REFUSED(from_torch(at::_efficientzerotensor({2})), "no memory");
  EXPECT_REFUSED(from_torch(plain.to(at::kFloat8_e5m2fnuz)), "Float8_e5m2fnuz");
  float data[2] = {};
  EXPECT_REFUSED(to_torch(Tensor::view(data + 1, DType::f32, {2}, {-1})), "negative strides");
  EXPECT_REFUSED(to_torch(Tensor::view(&std::as_const(data[0]), DType::f32, {2})), "read-only");
  const Net net(1);
  net.rare.mutable_grad() = torch::ones({4}).to_sparse();
  EXPECT_REFUSED(gradients_of(net), "\"head.rare\" is sparse");
  EXPECT_REFUSED(adopt_gradients(net, {{"used", Tensor::from({1.0F})}}), "\"used\" differs");
}

torch::Tensor with_storage_of(std::size_t bytes, const torch::Tensor& tensor) {
  at::native::resize_bytes_cpu(tensor.storage().unsafeGetStorageImpl(), bytes);
  return tensor;
}

TEST(Torch, ATensorThatEndsPastItsStorageIsRefused) {
  const auto strided = [] { return torch::arange(24.0).view({4, 6}).slice(0, 1).slice(1, 0, 6, 2).t(); };
  EXPECT_REFUSED(from_torch(with_storage_of(0, torch::ones({9}))), "storage");
  EXPECT_REFUSED(from_torch(with_storage_of(0, torch::ones({9}).slice(0, 3))), "storage");
  EXPECT_REFUSED(from_torch(with_storage_of(23 * sizeof(float) - 1, strided())), "storage");
  EXPECT_TRUE(to_torch(from_torch(with_storage_of(23 * sizeof(float), strided()))).equal(strided()));
  EXPECT_EQ(from_torch(with_storage_of(0, torch::ones({9}).slice(0, 3, 3))).numel(), 0U);
  const Net net(1);
  with_storage_of(4, net.rare);
  EXPECT_REFUSED(parameters_of(net), "\"head.rare\" ends past its storage");
}

TEST(Torch, ATensorThatOnlyStandsForAnotherIsRefused) {
  const torch::Tensor part = torch::ones({9, 2}).slice(0, 3);
  EXPECT_REFUSED(from_torch(at::functionalization::impl::to_functional_tensor(part)), "functional");
  EXPECT_REFUSED(from_torch(at::addBatchDim(part, 1, 0)), "no memory");
  // As Python makes a wrapper subclass: the storage has a size, but no address.
  const torch::Tensor wrapper = torch::ones({9}).slice(0, 3);
  wrapper.storage().set_data_ptr_noswap(at::DataPtr(nullptr, at::kCPU));
  EXPECT_REFUSED(from_torch(wrapper), "no memory");
  EXPECT_REFUSED(from_torch(torch::ones({2}, at::kByte).view(at::ScalarType::UInt4)), "UInt4");
}

TEST(Torch, WhatAGraphProducedIsReadButNeverOverwritten) {
  const torch::Tensor activation = torch::zeros({2}, torch::requires_grad()).exp();
  Dict dict{{"activation", from_torch(activation)}};
  const torch::Tensor sum = to_torch(world->all_reduce(dict).values.at("activation"));
  EXPECT_FALSE(sum.requires_grad());
  EXPECT_TRUE(sum.equal(activation * world->size()));
  EXPECT_REFUSED(world->all_reduce_in_place(dict), "activation");
}

TEST(Torch, BroadcastOverwritesAModuleAndAutogradNotices) {
  Net net(world->rank() + 5.0F);
  const torch::Tensor stale = (net.used * net.used).sum();
  const void* const memory = net.used.data_ptr();
  EXPECT_EQ(parameters_of(net).size(), 2U);
  EXPECT_EQ(buffers_of(net).at("head.steps").as<Tensor>().raw_data(), net.steps.data_ptr());
  world->broadcast_in_place(net, 0);
  EXPECT_EQ(net.used.data_ptr(), memory);
  EXPECT_TRUE(net.used.equal(torch::full({2, 3}, 5.0)));
  EXPECT_TRUE(net.rare.equal(torch::full({4}, 5.0)));
  EXPECT_EQ(net.steps.item<int>(), 5);
  EXPECT_TRUE(net.used.requires_grad());
  EXPECT_THROW(stale.backward(), c10::Error);
}

TEST(Torch, AGradientThatOneRankHasReachesAll) {
  ASSERT_EQ(world->size(), 2);
  Net net(1);
  EXPECT_TRUE(gradients_of(net).empty());
  (world->rank() == 0 ? net.used.sum() : 3 * net.used.sum() + net.rare.sum()).backward();
  Dict gradients = gradients_of(net);
  EXPECT_EQ(gradients.contains("head.rare"), world->rank() == 1);
  world->all_reduce_in_place(gradients, {.op = Op::mean, .missing = Missing::zero});
  adopt_gradients(net, gradients);
  EXPECT_TRUE(net.used.grad().equal(torch::full({2, 3}, 2.0)));
  EXPECT_TRUE(net.rare.grad().equal(torch::full({4}, 0.5)));
}

#ifdef DOCS_BLOCK
TEST(Torch, TheBlockInTheDocsRuns) {
  namespace dc = dictcomm;
  Net model(world->rank() + 1.0F);
  const auto loss = [&] { return (model.used * model.used).sum() * world->rank(); };
  const torch::Tensor scores = torch::ones({world->rank() + 1});
#include DOCS_BLOCK
  EXPECT_TRUE(model.used.grad().equal(torch::ones({2, 3})));
  EXPECT_TRUE(all_scores.equal(torch::ones({3})));
}
#endif

TEST(Torch, TheOtherCallsReachTheCommunicator) {
  const Dict mine{{"x", from_torch(torch::full({2}, world->rank() + 1.0))}};
  EXPECT_EQ(world->all_reduce_async(mine, {.op = Op::max}).get().values, world->broadcast(mine, 1));
  EXPECT_EQ(world->all_gather_async(mine).get(), world->all_gather(mine));
  EXPECT_EQ(world->all_reduce(3).as<int>(), 6);
  EXPECT_EQ(world->split(world->rank()).all_reduce(mine).values, mine);

  const std::vector<Dict> all = world->all_gather(mine);
  EXPECT_EQ(world->all_to_all({mine, mine}), all);
  EXPECT_EQ(world->scatter(all, 1), mine);
  std::vector<Dict> taken;
  world->gather_each(mine, 0, [&taken](int /*rank*/, Dict part) { taken.push_back(std::move(part)); });
  EXPECT_EQ(taken, world->gather(mine, 0));
  if (world->rank() == 0) {
    world->send(mine, 1);
  } else {
    EXPECT_EQ(world->recv(0), all[0]);
  }
}

TEST(Torch, ASurvivorGetsATorchCommunicator) {
  TorchCommunicator group = world->split(0);
  if (group.rank() == 0) return;
  group = group.recover();
  group.commit();
  EXPECT_EQ(group.original_rank(), 1);
  EXPECT_EQ(group.lost(), std::vector{0});
}

TEST(Torch, ResultsComeFromTorchsAllocatorOnItsCurrentStreamAlone) {
  const DeviceAllocator allocator = on_torch_stream({}, GatherOptions{}).allocator;
  if (c10::impl::hasDeviceGuardImpl(at::kCUDA)) GTEST_SKIP() << "is for a LibTorch without CUDA";
  EXPECT_EQ(allocator(64, Device::cuda(2), {}), nullptr);

  static at::Tensor given;
  static std::optional<at::Device> asked;
  const FakeCuda cuda;
  torch::Library fake(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  fake.impl("empty.memory_format", [](c10::SymIntArrayRef size, std::optional<at::ScalarType> dtype,
                                      std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                                      std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> /*format*/) {
    asked = device;
    return given = at::empty_symint(size, at::TensorOptions().dtype(dtype));
  });
  EXPECT_EQ(allocator(64, Device::cuda(2), {}), nullptr);
  std::shared_ptr<void> memory = allocator(64, Device::cuda(2), torch_stream(Device::cuda(2)));
  EXPECT_EQ(asked, at::Device(at::kCUDA, 2));
  EXPECT_EQ(memory.get(), given.data_ptr());
  EXPECT_EQ(given.nbytes(), 64U);
  EXPECT_EQ(given.storage().use_count(), 2U);
  memory.reset();
  EXPECT_EQ(given.storage().use_count(), 1U);
  given.reset();
}

TEST(Torch, EveryCallTakesTheCurrentStreamOfItsTensorsDevice) {
  float never_read[2];
  const Tensor on_device = Tensor::view(never_read, DType::f32, {2}, {}, Device::cuda(2));
  Dict dict{{"host", 1}, {"deep", Dict{{"list", List{1, Value::tagged("tag", on_device)}}}}};
  if (!c10::impl::hasDeviceGuardImpl(at::kCUDA)) {
    EXPECT_REFUSED(torch_stream(Device::cuda(0)), "no LibTorch with CUDA");
  }
  FakeCuda cuda;
  EXPECT_EQ(to_torch(on_device).device(), at::Device(at::kCUDA, 2));
  EXPECT_EQ(from_torch(to_torch(on_device)).device(), Device::cuda(2));
  EXPECT_EQ(static_cast<void*>(on_torch_stream(dict, ReduceOptions{}).stream.handle), &cuda.handles[2]);
  const Stream chosen = torch_stream(Device::cuda(1));
  EXPECT_EQ(static_cast<void*>(on_torch_stream(dict, ReduceOptions{.stream = chosen}).stream.handle), &cuda.handles[1]);

  cuda.throws = true;  // ends each call before the library could touch the tensor
  EXPECT_EQ(on_torch_stream({{"host", Tensor::from({1})}}, ReduceOptions{}).stream.handle, nullptr);
  EXPECT_THROW((void)world->all_reduce(dict), FakeCuda::Asked);
  EXPECT_THROW(world->all_reduce_in_place(dict), FakeCuda::Asked);
  EXPECT_THROW((void)world->all_gather(dict), FakeCuda::Asked);
  EXPECT_THROW((void)world->gather(dict, 0), FakeCuda::Asked);
  EXPECT_THROW((void)world->broadcast(dict, 0), FakeCuda::Asked);
  EXPECT_THROW(world->broadcast_in_place(dict, 0), FakeCuda::Asked);
  EXPECT_THROW((void)world->all_reduce_async(dict), FakeCuda::Asked);
  EXPECT_THROW((void)world->all_reduce_in_place_async(dict), FakeCuda::Asked);
  EXPECT_THROW((void)world->all_gather_async(dict), FakeCuda::Asked);
  static_assert(!std::is_convertible_v<TorchCommunicator&, Communicator&>);
}

}  // namespace
