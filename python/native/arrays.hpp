// NumPy's arrays and torch's tensors, to and from Tensor without copies.
// A Tensor with no tag is a NumPy array wherever NumPy can hold it.
#pragma once
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <dictcomm/value.hpp>

#include "python/native/objects.hpp"

namespace dictcomm::python {

/// What the tensors of one input borrow.
struct Loan {
  std::vector<nb::object> owners;
  int device = -1;  ///< of the first CUDA tensor

  /// torch's current stream on that device.
  Stream stream() const;
};

enum class Access {
  exact,     ///< the receiver gets requires_grad and Parameter too
  elements,  ///< only the numbers matter
  write      ///< and they will be written to
};

void import_numpy();
/// The module torch.cuda, or None until the program has imported torch.
nb::object torch_cuda();

struct Array {
  Tensor tensor;
  std::string_view tag{};
};

/// None unless `object` is an array, a NumPy scalar or a tensor, with a dtype and layout that a Tensor can have.
std::optional<Array> view_array(nb::handle object, Access access, Loan& loan);
/// Whether it is an array or a tensor, which a call in place has written to unless it has refused it.
bool is_borrowed(nb::handle object);
bool is_numpy_integer(nb::handle object);
/// Whether it is a tensor whose storage ends before its elements, so that torch would crash in float() or repr().
bool is_unsafe_to_read(nb::handle object);
/// repr(), for any object that a user has passed.
std::string repr_of(nb::handle object);

/// Whether view_array() gives this tag.
bool is_array_tag(std::string_view tag);
bool is_torch_tag(std::string_view tag);
/// Shares the memory of `tensor`, which is contiguous. Throws Error if that needs torch, and nobody has imported it.
nb::object unpack_array(const Tensor& tensor, std::string_view tag);

}  // namespace dictcomm::python
