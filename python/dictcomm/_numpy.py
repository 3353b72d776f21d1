"""NumPy's values that the library's Tensor cannot hold."""

import math
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from ._codec import Codec, expect


def _fill_objects(array: NDArray[Any], state: list[Any]) -> None:
    shape, items = state
    if _count(shape) != len(expect(list, items)):
        raise ValueError("its items do not fit its shape")
    array.resize(shape, refcheck=False)  # it is empty, so has no views
    flat = array.reshape(-1)
    for index, item in enumerate(items):
        flat[index] = item


def _count(shape: tuple[int, ...]) -> int:
    return math.prod(expect(int, extent) for extent in expect(tuple, shape))


def _raw_state(array: NDArray[Any]) -> list[Any]:
    """A descr knows neither alignment, nor fields that are out of order."""
    return [array.dtype if array.dtype.names else dtype_to_descr(array.dtype), array.shape, array.tobytes()]


def _raw_array(state: list[Any]) -> NDArray[Any]:
    description, shape, data = state
    dtype = description if isinstance(description, np.dtype) else descr_to_dtype(description)
    if dtype.hasobject or len(expect(bytes, data)) != _count(shape) * dtype.itemsize:
        raise ValueError("its bytes do not fit its dtype and shape")
    return np.ndarray(shape, dtype, bytearray(data))


def _dtype_state(dtype: np.dtype[Any]) -> object:
    if dtype.names is None or dtype.fields is None:
        return dtype.subdtype or (dtype.char if dtype.isbuiltin == 1 or dtype.kind == "T" else dtype.str)
    fields = [(*dtype.fields[name], None) for name in dtype.names]
    columns = {key: [field[index] for field in fields] for index, key in enumerate(("formats", "offsets", "titles"))}
    return {"names": dtype.names, **columns, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}


def _flat_state(array: NDArray[Any]) -> list[Any]:
    return [array.shape, list(array.flat)]


FIXED: dict[type, Codec] = {
    np.str_: Codec("numpy.str", str.__str__, lambda text: np.str_(expect(str, text))),
    np.bytes_: Codec("numpy.bytes", lambda data: b"".join([data]), lambda data: np.bytes_(expect(bytes, data))),
}
_OBJECTS = Codec("numpy.objects", _flat_state, _fill_objects, lambda: np.empty(0, object), is_by_type=False)
_STRINGS = Codec(
    "numpy.strings",
    _flat_state,
    lambda state: np.array([expect(str, text) for text in expect(list, state[1])], dtype="T").reshape(state[0]),
    is_by_type=False,
)
_RAW = Codec("numpy.raw", _raw_state, _raw_array, is_by_type=False)
_RAW_SCALAR = Codec(
    "numpy.raw.scalar", lambda item: _raw_state(np.asarray(item)), lambda state: _raw_array(state)[()], is_by_type=False
)
_DTYPE = Codec("numpy.dtype", _dtype_state, np.dtype, is_by_type=False)
# For concat, which joins lists end to end.
TEXT_ROWS = Codec(
    "numpy.text.rows",
    np.ndarray.tolist,
    lambda rows: np.array(rows, dtype=str) if all(isinstance(row, str) for row in expect(list, rows)) else rows,
)
OBJECT_ROWS = Codec("numpy.object.rows", list, lambda rows: _OBJECTS.build([(len(rows),), rows]))

CODECS = (*FIXED.values(), _OBJECTS, _STRINGS, _RAW, _RAW_SCALAR, _DTYPE, TEXT_ROWS, OBJECT_ROWS)


def _is_numpys_own(dtype: np.dtype[Any]) -> bool:
    """Another package's dtype would come back as mere bytes."""
    return dtype.isbuiltin != 2 and (dtype.kind != "T" or dtype == np.dtype("T"))


def codec_of(value: Any) -> Codec | None:
    cls = type(value)
    if cls in FIXED:
        return FIXED[cls]
    if isinstance(value, np.dtype):
        return _DTYPE if _is_numpys_own(value) and value.metadata is None else None
    is_scalar = isinstance(value, np.generic) and cls is value.dtype.type
    if not (is_scalar or cls is np.ndarray) or not _is_numpys_own(value.dtype):
        return None
    if not value.dtype.hasobject:
        return _RAW_SCALAR if is_scalar else _RAW
    return None if is_scalar else _STRINGS if value.dtype.kind == "T" else _OBJECTS if value.dtype == object else None
