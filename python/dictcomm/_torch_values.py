"""torch's values that the library's Tensor cannot hold. Nothing here imports torch."""

import sys
from typing import Any

from ._codec import Codec, Unfit, expect, name_of
from ._tensors import is_plain_tensor, is_transformed

_CONSTANT_TYPES = ("torch.dtype", "torch.layout", "torch.memory_format", "torch.qscheme")
# The names of a compressed layout's two tensors of indices.
_INDICES = {
    **dict.fromkeys(("torch.sparse_csr", "torch.sparse_bsr"), ("crow_indices", "col_indices")),
    **dict.fromkeys(("torch.sparse_csc", "torch.sparse_bsc"), ("ccol_indices", "row_indices")),
}


def _torch() -> Any:
    if not hasattr(torch := sys.modules.get("torch"), "nn"):
        raise Unfit("is one of torch's values; import torch before the call")
    return torch


def _constant(name: str) -> object:
    constant = vars(_torch()).get(name)
    if name_of(type(constant)) not in _CONSTANT_TYPES:
        raise ValueError(f"torch {_torch().__version__} has no constant {name!r}")
    return constant


def _memory_order(tensor: Any) -> list[int]:
    """Its dimensions, from the outermost in memory. An expanded tensor has no such order."""
    strides = tensor.stride()
    dimensions = list(range(len(strides)))
    return dimensions if 0 in strides or tensor.is_contiguous() else sorted(dimensions, key=lambda each: -strides[each])


def has_more_than_elements(tensor: Any) -> bool:
    """Whether a dense tensor has attributes, or a memory format that is not the usual one."""
    return bool(vars(tensor)) or _memory_order(tensor) != list(range(tensor.dim()))


def _compressed_parts(tensor: Any, names: tuple[str, str]) -> list[Any]:
    return [*(getattr(tensor, name)() for name in names), tensor.values(), list(tensor.shape), tensor.layout]


def _sorted(tensor: Any) -> Any:
    """By way of the layout that compresses the other dimension."""
    name = str(tensor.layout).removeprefix("torch.")
    other = getattr(_torch(), name[:-1] + ("c" if name.endswith("r") else "r"))
    return tensor.to_sparse(layout=other).to_sparse(layout=tensor.layout)


def _parts(tensor: Any) -> list[Any]:
    if tensor.is_meta:
        return ["meta", tensor.dtype, list(tensor.shape), list(tensor.stride())]
    if tensor.is_sparse:
        return ["coo", tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
    if names := _INDICES.get(str(tensor.layout)):
        parts = _compressed_parts(tensor, names)
        try:
            _torch()._validate_sparse_compressed_tensor_args(*parts)
        except RuntimeError:  # torch's own products leave indices unsorted, which the receiver's check refuses
            parts = _compressed_parts(_sorted(tensor), names)
        return ["compressed", *parts]
    order = _memory_order(tensor)
    return ["dense", tensor.permute(order), [order.index(each) for each in range(len(order))]]


def _of_parts(form: str, *parts: Any) -> Any:
    torch = _torch()
    if form == "meta":
        return torch.empty_strided(parts[1], parts[2], dtype=parts[0], device="meta")
    if form == "dense":
        return expect(torch.Tensor, parts[0]).permute(parts[1]).detach()
    tensors = [expect(torch.Tensor, part) for part in parts[:-2]]
    # Unchecked, indices beyond the shape would have torch write outside its memory.
    options = {"device": tensors[-1].device, "check_invariants": True}
    if form == "coo":
        return torch.sparse_coo_tensor(*tensors, parts[-2], is_coalesced=parts[-1], **options)
    return torch.sparse_compressed_tensor(*tensors, parts[-2], layout=parts[-1], **options)


def _tensor_state(tensor: Any, attributes: dict[str, Any]) -> list[Any]:
    return [_parts(tensor.detach()), tensor.requires_grad, type(tensor) is not _torch().Tensor, attributes]


def _tensor(state: list[Any]) -> Any:
    parts, requires_grad, is_parameter, attributes = state
    bare = _of_parts(*expect(list, parts))
    tensor = _torch().nn.Parameter(bare, requires_grad) if is_parameter else bare.requires_grad_(requires_grad)
    vars(tensor).update(expect(dict, attributes))
    return tensor


_CONSTANT = Codec("torch.constant", lambda constant: str(constant).removeprefix("torch."), _constant)
_BY_NAME = {
    **dict.fromkeys(_CONSTANT_TYPES, _CONSTANT),
    "torch.Size": Codec("torch.Size", list, lambda extents: _torch().Size(expect(list, extents))),
    "torch.device": Codec("torch.device", str, lambda name: _torch().device(expect(str, name))),
}
_TENSOR = Codec("torch.tensor", lambda tensor: _tensor_state(tensor, {}), _tensor, is_by_type=False)
_TENSOR_WITH_ATTRIBUTES = _TENSOR._replace(to_state=lambda tensor: _tensor_state(tensor, dict(vars(tensor))))

CODECS = (*_BY_NAME.values(), _TENSOR)


def codec_of_type(cls: type) -> Codec | None:
    return _BY_NAME.get(name_of(cls))


def codec_of_tensor(tensor: Any, *, as_torch: bool, is_readable: bool) -> Codec | None:
    """`is_readable` says that it is dense, and that the native module could send its elements."""
    if not is_plain_tensor(tensor) or tensor.is_nested or tensor.is_quantized or is_transformed(tensor):
        return None
    is_dense = tensor.layout == _torch().strided
    is_sparse = tensor.is_sparse or str(tensor.layout) in _INDICES
    if is_readable or (is_dense if tensor.is_meta else is_sparse):
        return _TENSOR_WITH_ATTRIBUTES if as_torch else _TENSOR
    return None
