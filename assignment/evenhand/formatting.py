"""How messages quote a user's values, and suggest the name that was meant."""

import json
from collections.abc import Iterable
from difflib import get_close_matches
from heapq import nsmallest
from itertools import islice, pairwise

_SHOWN_CHARACTERS = 80
_LISTED_NAMES = 20
_COMPARED_NAMES = 2000


def show(value: object) -> str:
    """A user's value as a message quotes it: JSON, on one short line."""
    return clip(json.dumps(value, ensure_ascii=False, default=str))


def printable(text: str) -> str:
    """One line, with control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def exact_percent(share: float) -> str:
    """A share that a user wrote, such as an experiment's traffic, with all its digits."""
    return f"{share * 100:.6g}%"


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for an unknown name: the closest known name, or else a list of the choices."""
    names, typed = list(islice(known, _COMPARED_NAMES)), name[:_SHOWN_CHARACTERS].lower()
    # difflib is slow, so it sees only the names with the most pairs of letters in common.
    pairs = set(pairwise(typed))
    likely = nsmallest(10, names, key=lambda each: len(pairs.symmetric_difference(pairwise(each))))
    if near := get_close_matches(typed, likely, n=1):
        return f"Did you mean {show(near[0])}?"
    if not names:
        return "There are none yet."
    return f"Choose from: {', '.join(names[:_LISTED_NAMES])}{', …' if len(names) > _LISTED_NAMES else '.'}"


def clip(text: str) -> str:
    clipped = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
    return printable(clipped)
