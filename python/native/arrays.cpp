#include "python/native/arrays.hpp"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <cstring>

#include <dictcomm/dlpack.hpp>

// DLPack's table of C functions, which costs a fraction of what its capsules do. Older headers and torches lack it.
#define DICTCOMM_HAS_DLPACK_TABLE (DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3)

namespace dictcomm::python {
namespace {

// Stored frames hold these.
constexpr std::string_view kScalarTag = "numpy.scalar";
constexpr std::string_view kTorchTags[2][2] = {{"torch", "torch.grad"}, {"torch.param", "torch.param.grad"}};

constexpr int kNotInNumPy = NPY_NOTYPE;
constexpr int kNumPyTypes[] = {NPY_BOOL,    NPY_UINT8,     NPY_INT8,       NPY_UINT16,  NPY_INT16,   NPY_UINT32,
                               NPY_INT32,   NPY_UINT64,    NPY_INT64,      NPY_FLOAT16, kNotInNumPy, NPY_FLOAT32,
                               NPY_FLOAT64, NPY_COMPLEX64, NPY_COMPLEX128, kNotInNumPy, kNotInNumPy};
static_assert(std::size(kNumPyTypes) == detail::kDTypeCount);

std::optional<DType> dtype_of(PyArrayObject* array) {
  const int type = PyArray_TYPE(array);
  const int* found = std::ranges::find(kNumPyTypes, type == NPY_LONGLONG    ? NPY_INT64
                                                    : type == NPY_ULONGLONG ? NPY_UINT64
                                                                            : type);
  if (found == std::end(kNumPyTypes) || !PyArray_ISNOTSWAPPED(array)) return std::nullopt;
  return static_cast<DType>(found - kNumPyTypes);
}

PyArrayObject* as_array(nb::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }

[[noreturn]] void refuse_write(const std::string& what) {
  throw Error(Errc::invalid_argument, "is " + what + ", which cannot be written in place; pass a copy");
}

std::optional<Array> view_numpy(nb::handle object, Access access, Loan& loan) {
  PyArrayObject* array = as_array(object);
  const std::optional<DType> dtype = dtype_of(array);
  if (!dtype) return std::nullopt;
  const auto item = static_cast<std::int64_t>(item_size(*dtype));
  const std::span<const std::int64_t> shape(PyArray_DIMS(array), PyArray_NDIM(array));
  std::vector<std::int64_t> strides;
  if (!PyArray_IS_C_CONTIGUOUS(array)) strides.assign(PyArray_STRIDES(array), PyArray_STRIDES(array) + shape.size());
  if (!PyArray_ISALIGNED(array) || std::ranges::any_of(strides, [item](auto step) { return step % item != 0; })) {
    if (access == Access::write) refuse_write("an array whose elements are not aligned");
    return view_numpy(take(PyArray_NewCopy(array, NPY_CORDER)), access, loan);
  }
  if (access == Access::write && !PyArray_ISWRITEABLE(array)) refuse_write("a read-only array");
  for (std::int64_t& step : strides) step /= item;
  loan.owners.push_back(nb::borrow(object));
  return Array{Tensor::view(PyArray_DATA(array), *dtype, shape, strides)};
}

std::optional<Array> view_numpy_scalar(nb::handle object, Loan& loan) {
  const nb::object array = take(PyArray_FromScalar(object.ptr(), nullptr));
  if (nb::object(array.attr("dtype").attr("type")).ptr() != object.type().ptr()) return std::nullopt;  // a subclass
  std::optional<Array> view = view_numpy(array, Access::elements, loan);
  if (view) view->tag = kScalarTag;
  return view;
}

nb::object unpack_numpy(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  nb::object array = take(PyArray_New(&PyArray_Type, static_cast<int>(shape.size()), shape.begin(),
                                      kNumPyTypes[static_cast<int>(tensor.dtype())], nullptr, tensor.raw_data(), 0,
                                      tensor.raw_data() != nullptr ? NPY_ARRAY_CARRAY : 0, nullptr));
  if (tensor.raw_data() == nullptr) return array;
  auto copy = std::make_unique<Tensor>(tensor);
  nb::object owner = take(PyCapsule_New(copy.get(), nullptr, [](PyObject* capsule) {
    delete static_cast<Tensor*>(PyCapsule_GetPointer(capsule, nullptr));
  }));
  std::ignore = copy.release();
  if (PyArray_SetBaseObject(as_array(array), owner.release().ptr()) != 0) throw nb::python_error();
  return array;
}

struct Torch {
  nb::handle module, tensor, parameter, to_dlpack, from_dlpack, is_neg, is_conj, untyped_storage, uint8, int8, strided;
  nb::handle requires_grad, dtype, data_ptr, nbytes, is_meta, layout;  // names
#if DICTCOMM_HAS_DLPACK_TABLE
  const DLPackExchangeAPI* table = nullptr;
#endif
};

/// Null until the program has imported it: a value received must never cause an import.
const Torch* find_torch() {
  static std::optional<Torch> torch;
  if (torch) return &*torch;
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!module || !nb::hasattr(module, "nn") || !nb::hasattr(module, "from_dlpack")) return nullptr;
  const auto keep = [](nb::handle owner, const char* name) { return nb::getattr(owner, name).release(); };
  const nb::handle tensor = keep(module, "Tensor");
  torch = Torch{module.inc_ref(),
                tensor,
                keep(keep(module, "nn"), "Parameter"),
                keep(module, "to_dlpack"),
                keep(module, "from_dlpack"),
                keep(tensor, "is_neg"),
                keep(tensor, "is_conj"),
                keep(tensor, "untyped_storage"),
                keep(module, "uint8"),
                keep(module, "int8"),
                keep(module, "strided"),
                PyUnicode_InternFromString("requires_grad"),
                PyUnicode_InternFromString("dtype"),
                PyUnicode_InternFromString("data_ptr"),
                PyUnicode_InternFromString("nbytes"),
                PyUnicode_InternFromString("is_meta"),
                PyUnicode_InternFromString("layout")};
#if DICTCOMM_HAS_DLPACK_TABLE
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    const auto* table = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (table->header.version.major == 1 && table->dltensor_from_py_object_no_sync != nullptr) torch->table = table;
  }
#endif
  return &*torch;
}

bool is_torch(nb::handle object, const Torch* torch) {
  return torch != nullptr && (object.type().is(torch->tensor) || object.type().is(torch->parameter));
}

nb::object call(nb::handle function, nb::handle argument) {
  return take(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

/// Its shape and strides last until torch next changes the tensor.
DLTensor dlpack_of(const Torch& torch, nb::handle object, Loan& loan) {
#if DICTCOMM_HAS_DLPACK_TABLE
  if (torch.table != nullptr) {
    DLTensor view;
    if (torch.table->dltensor_from_py_object_no_sync(object.ptr(), &view) != 0) throw nb::python_error();
    return view;
  }
#endif
  const nb::handle capsule = loan.owners.emplace_back(call(torch.to_dlpack, object));
  const auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (managed == nullptr) throw nb::python_error();
  return managed->dl_tensor;
}

/// DLPack gives the address at which the elements would lie, even where the storage is gone or ends before them.
bool lies_in_storage(const Torch& torch, nb::handle object, const Tensor& view, Loan& loan) {
  if (view.numel() == 0) return true;
  std::int64_t last = static_cast<std::int64_t>(view.numel()) - 1;
  if (!view.is_contiguous()) {
    const Strides strides = view.strides();
    last = 0;
    for (std::size_t d = 0; d < strides.size(); ++d) last += (view.shape()[d] - 1) * strides[d];
  }
  // This is what is held, since the tensor lets go of it when its `data` is set.
  const nb::handle storage = loan.owners.emplace_back(call(torch.untyped_storage, object));
  const auto ask = [storage](nb::handle method) {
    return nb::cast<std::uintptr_t>(take(PyObject_CallMethodNoArgs(storage.ptr(), method.ptr())));
  };
  const std::uintptr_t start = ask(torch.data_ptr);
  const auto first = reinterpret_cast<std::uintptr_t>(view.raw_data());
  return start != 0 && first >= start && first - start + (last + 1) * item_size(view.dtype()) <= ask(torch.nbytes);
}

/// DLPack passes torch's integers of 1 to 7 bits off as bytes.
bool is_retyped(const Torch& torch, nb::handle object, DType dtype) {
  return (dtype == DType::u8 || dtype == DType::i8) &&
         !nb::getattr(object, torch.dtype).is(dtype == DType::u8 ? torch.uint8 : torch.int8);
}

/// None for whatever dictcomm._tensors has to explain.
std::optional<Tensor> view_elements(const Torch& torch, nb::handle object, Access access, Loan& loan) {
  std::optional<Tensor> tensor;
  try {
    tensor = from_dlpack(dlpack_of(torch, object, loan));
    if (is_retyped(torch, object, tensor->dtype()) || !lies_in_storage(torch, object, *tensor, loan))
      return std::nullopt;
  } catch (nb::python_error& error) {
    message_of(error);
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
  // These two flags stand for arithmetic that torch has put off, and DLPack drops them.
  if (call(torch.is_neg, object).is(Py_True) ||
      (detail::is_complex(tensor->dtype()) && call(torch.is_conj, object).is(Py_True))) {
    if (access == Access::write) refuse_write("a conjugated or negated view");
    return view_elements(torch, object.attr("resolve_conj")().attr("resolve_neg")(), access, loan);
  }
  return tensor;
}

std::optional<Array> view_torch(const Torch& torch, nb::handle object, Access access, Loan& loan) {
  // Meta and sparse tensors can be sent, and torch takes most of a millisecond to say that DLPack cannot have them.
  const bool is_exact = access == Access::exact;
  if (is_exact &&
      (nb::getattr(object, torch.is_meta).is(Py_True) || !nb::getattr(object, torch.layout).is(torch.strided)))
    return std::nullopt;
  std::optional<Tensor> tensor = view_elements(torch, object, access, loan);
  if (!tensor) return std::nullopt;
  if (loan.device < 0) loan.device = tensor->device().index();
  if (access == Access::write) {
    // A backward pass that needs the old values must fail, as after any of torch's own in-place operations.
    if (!object.attr("is_inference")().is(Py_True))
      torch.module.attr("autograd").attr("graph").attr("increment_version")(object);
  }
  const bool is_parameter = is_exact && object.type().is(torch.parameter);
  const bool has_grad = is_exact && nb::getattr(object, torch.requires_grad).is(Py_True);
  return Array{std::move(*tensor), kTorchTags[is_parameter][has_grad]};
}

nb::object unpack_torch(const Torch& torch, const Tensor& tensor) {
  if (tensor.numel() == 0 && !tensor.device().is_host()) {  // torch would look the null pointer up
    const std::string device = "cuda:" + std::to_string(tensor.device().index());
    return unpack_torch(torch, Tensor::empty(tensor.dtype(), tensor.shape())).attr("to")(str_of(device));
  }
#if DICTCOMM_HAS_DLPACK_TABLE
  if (torch.table != nullptr) {
    void* object = nullptr;  // stays so if it fails
    torch.table->managed_tensor_to_py_object_no_sync(to_dlpack_versioned(tensor).release(), &object);
    return take(static_cast<PyObject*>(object));
  }
#endif
  DLPackPtr<DLManagedTensor> managed = to_dlpack(tensor);
  // A consumer renames the capsule that it takes over.
  const nb::object capsule = take(PyCapsule_New(managed.get(), "dltensor", [](PyObject* self) {
    if (PyCapsule_IsValid(self, "dltensor") != 0)
      detail::DLPackDeleter()(static_cast<DLManagedTensor*>(PyCapsule_GetPointer(self, "dltensor")));
  }));
  std::ignore = managed.release();
  return call(torch.from_dlpack, capsule);
}

}  // namespace

nb::object torch_cuda() {
  const Torch* torch = find_torch();
  return torch != nullptr ? torch->module.attr("cuda") : nb::none();
}

Stream Loan::stream() const {
  if (device < 0) return {};
  const nb::object handle = torch_cuda().attr("current_stream")(device).attr("cuda_stream");
  return static_cast<CUstream_st*>(PyLong_AsVoidPtr(handle.ptr()));
}

void import_numpy() {
  if (_import_array() < 0) throw nb::python_error();
}

std::optional<Array> view_array(nb::handle object, Access access, Loan& loan) {
  if (PyArray_CheckExact(object.ptr())) return view_numpy(object, access, loan);
  if (PyArray_IsScalar(object.ptr(), Generic)) return view_numpy_scalar(object, loan);
  const Torch* torch = find_torch();
  return is_torch(object, torch) ? view_torch(*torch, object, access, loan) : std::nullopt;
}

bool is_borrowed(nb::handle object) {
  if (PyArray_CheckExact(object.ptr())) return true;
  const Torch* torch = find_torch();
  return torch != nullptr &&
         PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch->tensor.ptr())) != 0;
}

bool is_unsafe_to_read(nb::handle object) {
  if (PyFloat_Check(object.ptr()) || PyLong_Check(object.ptr())) return false;
  const Torch* torch = find_torch();
  return torch != nullptr && nb::isinstance(object, torch->tensor) &&
         !nb::module_::import_("dictcomm._tensors").attr("short_storage")(object).is_none();
}

std::string repr_of(nb::handle object) {
  return is_unsafe_to_read(object) ? "a tensor whose storage is too short" : string_of(nb::repr(object));
}

bool is_numpy_integer(nb::handle object) {
  return PyArray_IsScalar(object.ptr(), Integer) && !PyArray_IsScalar(object.ptr(), Timedelta);
}

bool is_torch_tag(std::string_view tag) {
  const auto has_it = [tag](const auto& pair) { return tag == pair[0] || tag == pair[1]; };
  return std::ranges::any_of(kTorchTags, has_it);
}

bool is_array_tag(std::string_view tag) { return tag == kScalarTag || is_torch_tag(tag); }

nb::object unpack_array(const Tensor& tensor, std::string_view tag) {
  if ((tag.empty() || tag == kScalarTag) && tensor.device().is_host() &&
      kNumPyTypes[static_cast<int>(tensor.dtype())] != kNotInNumPy) {
    nb::object array = unpack_numpy(tensor);
    return tag.empty() ? array : take(PyArray_Return(as_array(array.release())));
  }
  const Torch* torch = find_torch();
  if (torch == nullptr) throw Error(Errc::invalid_argument, "is a torch tensor; import torch before the call");
  nb::object result = unpack_torch(*torch, tensor);
  const bool has_grad = tag.ends_with(".grad");
  if (tag.starts_with(kTorchTags[1][0])) return torch->parameter(result, has_grad);
  return has_grad ? result.attr("requires_grad_")() : result;
}

}  // namespace dictcomm::python
