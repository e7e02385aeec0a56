"""Bandits' weights, which are published beside the config. They change too often to be versions of it."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from evenhand.bucketing import BUCKETS
from evenhand.versions.model import Phase, Version

Context = tuple[str, ...]
"""A request's `name=value` for each of a bandit's `context` dimensions that it has, in that order."""
Buckets = tuple[Annotated[int, Field(ge=0, le=BUCKETS)], ...]
"""How many buckets each arm has, in the config's order."""


class ContextWeights(BaseModel):
    model_config = ConfigDict(frozen=True)

    context: Context
    buckets: Buckets


class PhaseWeights(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    started_ms: int
    """The phase's start, which tells it from a namesake on a server that was reset."""
    time_ms: int
    """Always later than that of the weights that these replace."""
    buckets: Buckets
    """For a request whose context is not listed."""
    contexts: tuple[ContextWeights, ...] = ()

    def fit(self, phase: Phase) -> bool:
        """Whether they are this phase's, and give each of its open arms a chance."""
        arms = phase.definition.arms
        return self.started_ms == phase.started_ms and all(
            len(own) == len(arms)
            and all(count or arm.name in phase.removed_arms for arm, count in zip(arms, own, strict=True))
            for own in (self.buckets, *(each.buckets for each in self.contexts))
        )


class Weights(BaseModel):
    """The body of `GET /v1/weights`."""

    model_config = ConfigDict(frozen=True)

    phases: dict[str, PhaseWeights] = Field(default_factory=dict, description='By "experiment:phase".')


NO_WEIGHTS = Weights()


def newest(version: Version, sources: Iterable[Mapping[str, PhaseWeights]]) -> Weights:
    """The latest of each running bandit, so that a source that lags or was emptied takes nothing back."""
    found: dict[str, PhaseWeights] = {}
    for source in sources:
        for phase in version.running_bandits:
            own, best = source.get(phase.key), found.get(phase.key)
            if own and (best is None or own.time_ms > best.time_ms) and own.fit(phase):
                found[phase.key] = own
    return Weights(phases=found)
