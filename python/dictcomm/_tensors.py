"""Why a torch tensor cannot be read where it lies. Nothing here imports torch or touches a tensor's elements."""

import sys
from typing import Any

_DTYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"),
)


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_tensor(value: object) -> bool:
    return is_tensor(value) and type(value) in (sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter)


def _is_a(tensor: Any, *names: str) -> bool:
    """By name, as these classes move between torch's modules."""
    return any(cls.__name__ in names and cls.__module__.startswith("torch.") for cls in type(tensor).__mro__)


def _is_wrapper(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def is_transformed(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return bool(
        _is_a(tensor, "FunctionalTensor")
        or torch._is_functional_tensor(tensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def short_storage(value: Any) -> str | None:
    """For a tensor whose elements lie past the end of its storage. torch itself crashes on printing one."""
    if not is_tensor(value):
        return None
    try:
        if value.layout != sys.modules["torch"].strided or value.is_meta or value.is_quantized or value.numel() == 0:
            return None
        last = sum((extent - 1) * step for extent, step in zip(value.shape, value.stride(), strict=True))
        needed = (value.storage_offset() + last + 1) * value.element_size()
        held = value.untyped_storage().nbytes()
    except (RuntimeError, ValueError):  # it has no storage, or no shape
        return None
    if held >= needed or _is_wrapper(value):
        return None
    return (
        f"whose storage has {held} bytes of the {needed} that it needs, as when FSDP has freed it; "
        "send it while it is unsharded, as inside summon_full_params(), or send the state_dict()"
    )


def obstacle(tensor: Any) -> str:
    """The cause and the remedy, to follow "is a tensor, "."""
    torch = sys.modules["torch"]
    if _is_a(tensor, "DTensor"):
        return "which is spread over ranks; call full_tensor() on all of them first, or to_local() for this rank's part"
    if _is_a(tensor, "AsyncCollectiveTensor"):
        return "whose collective may not have ended; call wait() first"
    if _is_a(tensor, "UninitializedTensorMixin"):
        return "which has no elements yet; run a forward pass first"
    if _is_a(tensor, "FakeTensor") or tensor.is_meta:
        return "which has no data; send a real tensor, or its shape"
    if is_transformed(tensor):
        return "which belongs to vmap, grad or functionalize; make the call outside that transform"
    if tensor.is_nested:
        return "which is nested; send the list that unbind() gives"
    if tensor.layout != torch.strided:
        return "which is not dense; call to_dense() first"
    if tensor.is_quantized:
        return "which is quantized; call dequantize() or int_repr() first"
    if not is_plain_tensor(tensor):
        return (
            "a subclass that dictcomm does not know; call as_subclass(torch.Tensor) if it holds its own elements, "
            "or dictcomm.register(cls, to_state, from_state) on all ranks"
        )
    if str(tensor.dtype).removeprefix("torch.") not in _DTYPES:
        return "whose dtype dictcomm does not have; convert it, or send view(torch.uint8) and view that back"
    if tensor.device.type not in ("cpu", "cuda"):
        return "which is on neither the CPU nor a CUDA device; call cpu() first"
    if tensor.dim() > 64:
        return "which has more than 64 dimensions; reshape it"
    return "which has no aligned memory of its own; call clone() first"


def plain_view(tensor: Any) -> Any:
    """The same memory as a torch.Tensor, for a subclass that holds its own elements; otherwise None."""
    torch = sys.modules["torch"]
    if is_plain_tensor(tensor) or _is_wrapper(tensor) or _is_a(tensor, "UninitializedTensorMixin"):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        return (
            None
            if tensor.is_nested or tensor.layout != torch.strided
            else torch.Tensor.as_subclass(tensor, torch.Tensor)
        )
