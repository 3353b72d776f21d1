"""The one pickle that holds all of a value's leaves that cannot travel as data, where that is allowed."""

import copyreg
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from ._codec import Codec, name_of
from ._errors import warn
from ._tensors import short_storage

_warned: set[str] = set()


def _pickler(file: io.BytesIO) -> pickle.Pickler:
    """It refuses a tensor whose storage is too short: that would load with arbitrary elements."""
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    if tensor_class := getattr(sys.modules.get("torch"), "Tensor", None):
        custom = copyreg.dispatch_table.get(tensor_class)

        def reduce(tensor: Any) -> Any:
            if why := short_storage(tensor):
                raise ValueError(f"it holds a tensor {why}")
            return custom(tensor) if custom else tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

        pickler.dispatch_table = {**copyreg.dispatch_table, tensor_class: reduce}
    return pickler


def dumps(value: object, outsiders: Sequence[object] = ()) -> bytes | None:
    """None if the pickle would hold a copy of any of `outsiders`."""
    pickler = _pickler(file := io.BytesIO())
    pickler.dump(value)
    is_apart = not outsiders or pickler.memo.copy().keys().isdisjoint(map(id, outsiders))
    return file.getvalue() if is_apart else None


def warn_once_for_each_type(leaves: Sequence[object]) -> None:
    for name in sorted({name_of(cls) for cls in set(map(type, leaves))} - _warned):
        _warned.add(name)
        warn(f"dictcomm has pickled a {name}, as torch would; dictcomm.register lets it travel as data", UserWarning)


PICKLE = Codec("pickle", dumps, pickle.loads)
ITEM = Codec("pickle.item", list, lambda state: pickle.loads(state[1])[state[0]])
"""How a leaf comes back from C++, which has a copy of the pickle for each."""
