"""The notes by which history tells consumers and readers of each running phase's latest regression fit."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.aggregates.moments import AutomaticCap
from evenhand_service.state.stores import Store

FITS = "fits-1"
"""By phase. The number is the format's."""
FITS_CHANGED = ("history", "fits")
"""A note that changes whenever consumers have something to load."""
FITS_WANTED = "fits-wanted"
"""By phase: a reader is waiting for its fit."""
MIN_MEMBERS = 50
"""With fewer, no report would read the covariates, so none are published."""


class Published(BaseModel, frozen=True):
    """What consumers load."""

    files: dict[str, tuple[int, ...]] = {}
    """The files of predictions in the archive, each with the partitions whose members it holds."""
    caps: dict[str, AutomaticCap] = {}
    """By measure."""

    def file_of(self, partition: int) -> str | None:
        return next((name for name, partitions in self.files.items() if partition in partitions), None)


class Fit(BaseModel, frozen=True):
    published: Published = Published()
    changed_ms: int = 0
    """When `published` last changed. It grows with each change of any phase."""
    version: int
    """Of the config."""
    measures: frozenset[str]
    positions: tuple[int, ...]
    imports: int
    erasures: int
    """How much of the archive it was fitted on."""

    def reaches(self, positions: Sequence[int]) -> bool:
        return all(own >= other for own, other in zip(self.positions, positions, strict=False))


def fitted_measures(spec: PhaseSpec) -> frozenset[str]:
    if spec.merges_rankings or spec.bandit:
        return frozenset()
    return frozenset(key for key, each in spec.live.items() if each.adjusted)


def read_fit(store: Store, phase_key: str) -> Fit | None:
    return _parse(store.note(FITS, phase_key))


def read_fits(store: Store) -> dict[str, Fit]:
    return {key: fit for key, note in store.notes(FITS).items() if (fit := _parse(note))}


def _parse(note: bytes | None) -> Fit | None:
    """One that cannot be read is as good as none, since it will be replaced."""
    with suppress(ValidationError):
        return Fit.model_validate_json(note) if note else None
    return None
