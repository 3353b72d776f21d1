"""Options and results that are plain Python."""

import enum
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, SupportsIndex, TypeAlias

if TYPE_CHECKING:
    from ._native import Contributions

Op: TypeAlias = Literal["sum", "mean", "min", "max", "product", "any", "all", "bit_and", "bit_or", "bit_xor"]
Missing: TypeAlias = Literal["skip", "zero", "error"]
NonFinite: TypeAlias = Literal["propagate", "skip", "error"]
Place: TypeAlias = Literal["as_sent", "host", "device"]
Seconds: TypeAlias = float | timedelta
Key: TypeAlias = str | SupportsIndex
Path: TypeAlias = Key | tuple[Key, ...]


class AsTorch(enum.Enum):
    """What the patch gives as `allow_pickle`, so that values also keep what they do with torch."""

    WITH_PICKLE = True
    STRICT = False


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Another operation or weight for one key, and all beneath it."""

    op: Op | None = None
    weight: SupportsFloat | None = None


class Reduced(dict[Any, Any]):
    """The dict that all_reduce returns. It also tells who took part; a path is a key or a tuple of keys."""

    __slots__ = ("_contributions",)
    _contributions: "Contributions"

    def count(self, path: Path) -> int:
        """How many ranks contributed."""
        return self._contributions.count(path)

    def weight(self, path: Path) -> float:
        """A mean's denominator; for any other operation, the count."""
        return self._contributions.weight(path)

    def non_finite_ranks(self, path: Path) -> list[int]:
        """The ranks whose NaN or infinity made the result not finite."""
        return self._contributions.non_finite_ranks(path)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Only all_reduce knows who took part. Helpers that rebuild a mapping through its type get a plain one.
        return dict(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and checkpoints hold a plain dict, which loads without this package.
        return dict, (dict(self),)


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One rank's totals since it connected."""

    calls: int
    rounds: int
    messages_sent: int
    bytes_sent: int
    bytes_received: int
    negotiations: int
    paths: list[str]
    device_paths: list[str]
    waited: float
    """Seconds in calls during which nothing came from the others. Between two barriers, a straggler's grows least."""
