"""How a type that the native module does not know travels: as a tag, and a state made of simpler values.

Stored frames hold these tags and states, so they never change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

NATIVE = (type(None), bool, float, str, bytes, list, tuple, dict, np.ndarray)
"""The types that need no Codec, but for some arrays."""


class Unfit(Exception):
    """Why a value cannot be converted, as a predicate. The native module puts the path in front."""


class Codec(NamedTuple):
    """The native module reads the fields by position."""

    tag: str
    """If it is empty, the state arrives in the value's place."""
    to_state: Callable[[Any], Any]
    from_state: Callable[..., Any]
    """Makes the value of a state; or, given what `shell` has made and a state, fills that."""
    shell: Callable[[], Any] | None = None
    """Makes an empty value of a mutable type, so that its state can refer back to it."""
    is_by_type: bool = True
    """Whether it serves all values of the type, and not only some."""
    state_type: type = object
    """Checked before `from_state`, for the reason that `expect` has."""

    def build(self, state: Any) -> Any:
        expect(self.state_type, state)
        if self.shell is None:
            return self.from_state(state)
        value = self.shell()
        self.from_state(value, state)
        return value


def module_of(cls: type) -> str:
    return "__main__" if cls.__module__ == "__mp_main__" else cls.__module__  # as a spawned process calls it


def name_of(cls: type) -> str:
    return cls.__qualname__ if cls.__module__ == "builtins" else f"{module_of(cls)}.{cls.__qualname__}"


def expect(cls: Any, value: Any) -> Any:
    """For a state whose constructor would take other types too, such as a length for which to find memory."""
    if not isinstance(value, cls):
        raise TypeError(f"its state holds a {name_of(type(value))}")
    return value
