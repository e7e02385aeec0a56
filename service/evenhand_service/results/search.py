"""Searches and filters the list of experiments."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from evenhand_service.results.overview import Listing

Outcome = Literal[
    "", "draft", "running", "stopped", "halted", "shipped", "ship", "hold", "inconclusive", "keep_running"
]
Term = Annotated[str, Field(max_length=1000)]


class Filters(BaseModel):
    """An experiment must pass all that are given. Case is ignored."""

    search: Term = Field("", description="Words that must all be in its name, arms, prose, owner or tags.")
    owner: Term = ""
    tag: Term = ""
    layer: Term = ""
    metric: Term = Field("", description="Its primary metric, a guardrail, or one that it lists.")
    outcome: Outcome = Field("", description="Its `state`, or its verdict.")

    def select(self, listings: Iterable[Listing]) -> list[Listing]:
        return list(filter(self._passes, listings))

    def _passes(self, each: Listing) -> bool:
        return (
            _among(self.owner, [each.owner])
            and _among(self.tag, each.tags)
            and _among(self.layer, [each.layer])
            and _among(self.metric, each.metrics)
            and _among(self.outcome, [each.state, each.results.decision if each.results else None])
            and _mentions(each, self.search.casefold().split())
        )


def _among(wanted: str, values: Iterable[str | None]) -> bool:
    wanted = wanted.strip().casefold()
    return not wanted or any(wanted == value.strip().casefold() for value in values if value)


def _mentions(each: Listing, words: list[str]) -> bool:
    if not words:
        return True
    names = (each.experiment, each.layer, each.owner, *each.tags, *each.arms, *each.metrics)
    prose = (each.description, each.hypothesis, each.conclusion, *each.earlier_conclusions.values())
    reason = each.halted.reason if each.halted else None
    text = "\n".join(filter(None, (*names, *prose, reason))).casefold()
    return all(word in text for word in words)


def latest_first(listings: Iterable[Listing]) -> list[Listing]:
    """Those that have not ended, then the others by when they were shipped or ended."""

    def recency(each: Listing) -> float:
        time = each.shipped.time if each.shipped else each.ended
        return time.timestamp() if time else float("inf")

    return sorted(listings, key=recency, reverse=True)
