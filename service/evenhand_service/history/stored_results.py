"""Ended phases' results in the archive, where they outlive their events. One file holds all of a phase's."""

import logging
from urllib.parse import quote

from evenhand.versions.model import Phase, Version
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.horizon import history_horizon_ms, horizon_ms
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.state.history_answers import Answer, DamagedAnswer, decode, encode

log = logging.getLogger(__name__)

DIRECTORY = "results"


class StoredResults:
    def __init__(self, archive: Archive) -> None:
        self._storage = archive.storage
        self._names: set[str] | None = None

    def has(self, phase: Phase) -> bool:
        """The directory is listed once, since only the history process writes to it."""
        return phase.ended_ms is not None and _name(phase) in self._listed()

    def load(self, phase: Phase) -> dict[str, Answer]:
        """By `Query.key`. It is empty if the file is damaged or gone."""
        try:
            return decode(self._storage.read(_name(phase)))
        except (DamagedAnswer, FileNotFoundError) as error:
            log.error("The stored results of %s cannot be read from %s: %s", phase.key, _name(phase), error)
            return {}

    def save(self, phase: Phase, answers: dict[str, Answer]) -> None:
        self._storage.write(_name(phase), encode(answers))
        self._listed().add(_name(phase))

    def needed_since_ms(self, version: Version, snapshot: Snapshot) -> int | None:
        """Where the covariates begin of the phases that have no stored results, if there are any."""
        self._names = None
        unstored = (phase for phase in version.phases if not self.has(phase))
        needed = (
            history_horizon_ms(each.started_ms, snapshot.first_exposure_ms(each.key)) for each in unstored
        )
        return min(needed, default=None)

    def _listed(self) -> set[str]:
        if (names := self._names) is None:
            names = self._names = {entry.name for entry in self._storage.list(DIRECTORY)}
        return names


def horizon_of(phase: Phase, snapshot: Snapshot) -> int:
    return horizon_ms(phase.started_ms, snapshot.first_exposure_ms(phase.key))


def _name(phase: Phase) -> str:
    """With its start, since a store that was emptied for good numbers phases afresh."""
    return f"{DIRECTORY}/{quote(phase.experiment, safe='')}-{phase.phase}-{phase.started_ms}.json.gz"
