"""The two kinds of error: `InvalidInput`, which the user can correct, and `Unavailable`, often temporary.

Anything else is a bug. A subclass exists only where some handler must tell it from the rest.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from evenhand.formatting import clip, show

MAX_DETAILS = 100
MAX_ERRORS_READ = 60_000
"""Above this count, errors are not listed, because pydantic builds all at once, at about a kilobyte each."""

FieldPath = tuple[str | int, ...]


class InvalidInput(ValueError):
    """The message names the bad value and how to correct it. Commands print it without a traceback."""


class Unavailable(Exception):
    """A server, a disk or stored data cannot be used now. The message says why, and holds no secret."""


@dataclass(frozen=True)
class ErrorDetail:
    """What is wrong with one field of a config or a message."""

    path: FieldPath
    message: str
    line: int | None = None
    value: str | None = None
    """What was sent, as JSON, cut short if long."""
    config_may_lag: bool = False
    """Whether a newer config could make the field valid."""
    file: str | None = None
    """Which file the line is in, if the config is a directory."""

    @classmethod
    def at(
        cls, path: Sequence[str | int], phrase: str, *sent: object, config_may_lag: bool = False
    ) -> "ErrorDetail":
        """A detail for a request or event. `phrase` completes a sentence that begins with the field."""
        place, value = cls(tuple(path) or ("body",), phrase), _shown(*sent) if sent else None
        sentence = f"{place.field} {phrase}." + ("" if value is None else f" Got {value}.")
        return cls(place.path, sentence, None, value, config_may_lag)

    @property
    def field(self) -> str:
        """The path as text, such as `layers.ranking.experiments.two-tower.arms[1].weight`."""
        steps = (f"[{step}]" if isinstance(step, int) else f".{clip(step)}" for step in self.path)
        return "".join(steps).removeprefix(".")

    @property
    def index(self) -> int | None:
        """The position in the batch, if the field is inside one."""
        return self.path[1] if len(self.path) > 1 and isinstance(self.path[1], int) else None

    def __str__(self) -> str:
        place = ", ".join(filter(None, [self.file, f"line {self.line}" if self.line else ""]))
        return ": ".join(filter(None, [place, self.field, self.message]))


class InvalidMessage(InvalidInput):
    """A request or an event is not valid. It has at least one detail for each bad index of a batch."""

    def __init__(self, details: Iterable[ErrorDetail]) -> None:
        self.details = list(details)
        others = len(self.details) - 1
        super().__init__(self.details[0].message + (f" See errors for {others} more." if others else ""))


class InvalidConfig(InvalidInput):
    """A config is not valid. It has the first `MAX_DETAILS` details."""

    def __init__(self, details: Iterable[ErrorDetail]) -> None:
        self.details = list(islice(details, MAX_DETAILS))
        super().__init__("\n".join(map(str, self.details)))

    @classmethod
    def of(cls, message: str, line: int | None = None) -> "InvalidConfig":
        """An error with one detail, which names no field."""
        return cls([ErrorDetail((), message, line)])


class UnsafeEdit(InvalidConfig):
    """The config is valid, but applying it would move units, overfill a layer or undo a launch."""


class NotFound(InvalidInput):
    """No experiment, phase, layer, dimension or version has that name or number."""


class VersionConflict(InvalidInput):
    """The config is no longer at the version that the edit was meant for."""


def _shown(value: object) -> str:
    if isinstance(value, list | dict) and value:
        return f"{'an array' if isinstance(value, list) else 'an object'} of {len(value):,}"
    return show(value)
