"""What is wrong with a config or an edit, and the wording that all such messages share."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from heapq import nsmallest
from itertools import islice, pairwise

MAX_PROBLEMS = 100
MAX_ERRORS_READ = 60_000
"""Reading a validation's errors costs about a kilobyte each, and is all or none."""
_SHOWN_CHARACTERS = 80
_LISTED_NAMES = 20
_COMPARED_NAMES = 2000

FieldPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Problem:
    path: FieldPath
    message: str
    line: int | None = None

    @property
    def field(self) -> str:
        """The path as text, such as `layers.ranking.experiments.two-tower.arms[1].weight`."""
        steps = (f"[{step}]" if isinstance(step, int) else f".{_clip(step)}" for step in self.path)
        return "".join(steps).removeprefix(".")

    def __str__(self) -> str:
        return ": ".join(filter(None, [f"line {self.line}" if self.line else "", self.field, self.message]))


class ConfigError(Exception):
    """The config is not valid. Carries the first `MAX_PROBLEMS` problems."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(islice(problems, MAX_PROBLEMS))
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class UnsafeEdit(ConfigError):
    """The config is valid, but applying it would break a promise to a phase or overfill a layer."""


def show(value: object) -> str:
    """A user's value as a message quotes it: JSON, on one short line."""
    return _clip(json.dumps(value, ensure_ascii=False, default=str))


def printable(text: str) -> str:
    """One line, with control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def percent(share: float) -> str:
    return f"{share * 100:.6g}%"


def suggest(name: str, known: Iterable[str]) -> str:
    """The way forward from an unknown name: the nearest known one, or else the choices."""
    names, typed = list(islice(known, _COMPARED_NAMES)), name[:_SHOWN_CHARACTERS].lower()
    # difflib is slow, so it sees only the names with the most pairs of letters in common.
    pairs = set(pairwise(typed))
    likely = nsmallest(10, names, key=lambda each: len(pairs.symmetric_difference(pairwise(each))))
    if near := get_close_matches(typed, likely, n=1):
        return f"Did you mean {show(near[0])}?"
    if not names:
        return "There are none yet."
    return f"Choose from: {', '.join(names[:_LISTED_NAMES])}{', …' if len(names) > _LISTED_NAMES else '.'}"


def _clip(text: str) -> str:
    clipped = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
    return printable(clipped)
