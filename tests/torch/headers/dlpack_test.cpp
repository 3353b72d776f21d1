// Built twice: with LibTorch's dlpack.h, and with the system's, which on Debian 12 is 0.6.
#include <dictcomm/dlpack.hpp>

#include "refusal.hpp"

namespace dictcomm {
namespace {

using Floats = std::vector<float>;

/// Another library's f32[2,3], which counts the calls of its deleter.
template <class Managed = DLManagedTensor>
struct Producer {
  Producer() {
    managed.dl_tensor = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0};
    managed.manager_ctx = this;
    managed.deleter = [](Managed* self) { ++static_cast<Producer*>(self->manager_ctx)->deleted; };
  }
  float data[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  std::int64_t shape[2] = {2, 3};
  Managed managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): the constructor sets the device
  DLTensor& tensor = managed.dl_tensor;
  int deleted = 0;
};

TEST(DLPack, ImportAliasesAndHonoursOffsetAndStrides) {
  Producer source;
  EXPECT_EQ(from_dlpack(source.tensor).raw_data(), source.data);
  EXPECT_EQ(from_dlpack(source.tensor).to_vector<float>(), (Floats{0, 1, 2, 3, 4, 5}));
  std::int64_t strides[] = {-1, 2};
  source.tensor.strides = strides;
  source.tensor.byte_offset = 3 * sizeof(float);
  const Tensor view = from_dlpack(source.tensor);
  strides[0] = source.shape[0] = 99;  // the view has copies of these
  source.data[7] = -7;
  EXPECT_EQ(view.to_vector<float>(), (Floats{3, 5, -7, 2, 4, 6}));
  EXPECT_EQ(source.deleted, 0);
}

TEST(DLPack, TheDeleterRunsOnceAfterTheLastCopy) {
  Producer source;
  auto exported = to_dlpack(from_dlpack(&source.managed));
  EXPECT_EQ(source.deleted, 0);
  exported.reset();
  EXPECT_EQ(source.deleted, 1);

  source.tensor.dtype.lanes = 4;
  EXPECT_REFUSED(from_dlpack(&source.managed), "4 lanes");
  EXPECT_EQ(source.deleted, 2);

  Producer unowned;
  unowned.managed.deleter = nullptr;
  EXPECT_EQ(from_dlpack(&unowned.managed).numel(), 6U);
}

TEST(DLPack, ExportDescribesTheSameMemory) {
  float data[6] = {};
  const auto managed = to_dlpack(Tensor::view(data, DType::f32, {3, 2}, {1, 3}));
  const DLTensor& out = managed->dl_tensor;
  EXPECT_EQ(out.data, data);
  EXPECT_EQ(out.byte_offset, 0U);
  EXPECT_EQ(out.device.device_type, kDLCPU);
  ASSERT_EQ(out.ndim, 2);
  EXPECT_EQ(Shape(out.shape[0], out.shape[1], out.strides[0], out.strides[1]), Shape(3, 2, 1, 3));
}

TEST(DLPack, EveryDTypeAndRankComesBack) {
  for (int i = 0; i < detail::kDTypeCount; ++i) {
    for (const Shape& shape : {Shape(), Shape(0, 3), Shape(2, 1, 2, 1, 2, 3)}) {
      const Tensor sent = Tensor::empty(static_cast<DType>(i), shape);
      const Tensor back = from_dlpack(to_dlpack(sent).release());
      EXPECT_EQ(back.dtype(), sent.dtype());
      EXPECT_EQ(back.shape(), shape);
      EXPECT_EQ(back.raw_data(), sent.numel() == 0 ? nullptr : sent.raw_data());
    }
  }
}

TEST(DLPack, PinnedMemoryIsTheHostsAndCudaKeepsItsIndex) {
  Producer source;
  source.tensor.device = {kDLCUDAHost, 0};
  EXPECT_TRUE(from_dlpack(source.tensor).device().is_host());
  source.tensor.device = {kDLCUDA, 3};
  const Tensor view = from_dlpack(source.tensor);
  EXPECT_EQ(view.device(), Device::cuda(3));
  EXPECT_EQ(to_dlpack(view)->dl_tensor.device.device_type, kDLCUDA);
  EXPECT_EQ(to_dlpack(view)->dl_tensor.device.device_id, 3);
}

TEST(DLPack, RefusalsNameTheCause) {
  const auto import_with = [](void (*change)(DLTensor&)) {
    Producer source;
    change(source.tensor);
    from_dlpack(source.tensor);
  };
  EXPECT_REFUSED(import_with([](DLTensor& t) { t.device.device_type = kDLROCM; }), "device type 10");
  EXPECT_REFUSED(import_with([](DLTensor& t) { t.dtype.bits = 128; }), "code 2 with 128 bits");
  EXPECT_REFUSED(import_with([](DLTensor& t) { t.ndim = -1; }), "ndim is -1");
  EXPECT_REFUSED(import_with([](DLTensor& t) { t.shape = nullptr; }), "shape is a null pointer");
  EXPECT_REFUSED(import_with([](DLTensor& t) { t.shape[0] = -2; }), "negative extent");
  EXPECT_REFUSED(import_with([](DLTensor& t) { t.data = nullptr; }), "null pointer");
  EXPECT_REFUSED(import_with([](DLTensor& t) { t.byte_offset = 1; }), "aligned");
  EXPECT_REFUSED(from_dlpack(static_cast<DLManagedTensor*>(nullptr)), "null pointer");
  const float constant = 1;
  EXPECT_REFUSED(to_dlpack(Tensor::view(&constant, DType::f32, {})), "read-only");
}

#ifdef DLPACK_MAJOR_VERSION

TEST(DLPack, TheReadOnlyFlagTravelsBothWays) {
  for (const std::uint64_t flags : {0UL, DLPACK_FLAG_BITMASK_READ_ONLY}) {
    Producer<DLManagedTensorVersioned> source;
    source.managed.version = {1, 99};
    source.managed.flags = flags | DLPACK_FLAG_BITMASK_IS_COPIED;
    auto out = to_dlpack_versioned(from_dlpack(&source.managed));
    EXPECT_EQ(out->flags, flags);
    EXPECT_EQ(out->version.major, 1U);
    EXPECT_EQ(out->dl_tensor.data, source.data);
    EXPECT_EQ(source.deleted, 0);
    out.reset();
    EXPECT_EQ(source.deleted, 1);
  }
}

TEST(DLPack, AnotherMajorVersionIsDeletedUnread) {
  Producer<DLManagedTensorVersioned> source;
  source.managed.version = {2, 0};
  source.tensor.ndim = -1;
  EXPECT_REFUSED(from_dlpack(&source.managed), "major version 2");
  EXPECT_EQ(source.deleted, 1);
}

#endif

}  // namespace
}  // namespace dictcomm
