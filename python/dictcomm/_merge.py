from collections.abc import Iterable, Mapping
from typing import Any

from ._errors import InvalidArgumentError


def merge(parts: Iterable[Mapping[Any, Any] | None]) -> dict[Any, Any]:
    """The union of the parts' top-level keys, where the first part that has a key wins. Values are not copied."""
    result: dict[Any, Any] = {}
    for index, part in enumerate(parts):
        if part is not None and not isinstance(part, Mapping):
            raise InvalidArgumentError(f"merge: parts[{index}] is of type {type(part).__name__}; it must be a dict")
        for key, value in (part or {}).items():
            result.setdefault(key, value)
    return result
