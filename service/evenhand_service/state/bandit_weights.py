"""Bandits' weights in the store, and the copy on each node's disk that outlasts the store."""

import logging
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from evenhand.assign.weights import NO_WEIGHTS, PhaseWeights, Weights, newest
from evenhand.versions.model import Version
from evenhand_service.runtime.disk import write_atomically
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.threads import RetryLog
from evenhand_service.state.stores import Store

log = logging.getLogger(__name__)

WEIGHTS = "weights"
"""The kind of note that holds a running bandit's weights, by its phase's key."""


def read_weights(store: Store) -> dict[str, PhaseWeights | None]:
    """None stands for weights that are damaged, or of a newer format."""
    return {key: _decode(note) for key, note in store.notes(WEIGHTS).items()}


def put_weights(store: Store, key: str, weights: PhaseWeights) -> None:
    store.put_note(WEIGHTS, key, weights.model_dump_json().encode())


@lru_cache(maxsize=64)
def _decode(note: bytes) -> PhaseWeights | None:
    with suppress(ValidationError):
        return PhaseWeights.model_validate_json(note)
    return None


class KnownWeights:
    """The latest weights that a worker has seen. Its caller holds a lock around `adopt`."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store, self._path = store, settings.data_dir / "weights" / f"{settings.namespace}.json"
        self._saving = RetryLog("Saving the bandits' weights")
        self.current = _load(self._path)

    def fetch(self) -> dict[str, PhaseWeights]:
        """Blocks. It gives the store any that it has lost, for the nodes that start meanwhile."""
        stored = read_weights(self._store)
        for key, weights in self.current.phases.items():
            if key not in stored:
                put_weights(self._store, key, weights)
        return {key: weights for key, weights in stored.items() if weights}

    def adopt(self, version: Version, fetched: dict[str, PhaseWeights]) -> None:
        if (latest := newest(version, (self.current.phases, fetched))) != self.current:
            self.current = latest
            try:
                write_atomically(self._path, latest.model_dump_json().encode())
            except OSError as error:
                self._saving.failed(error)


def _load(path: Path) -> Weights:
    try:
        return Weights.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return NO_WEIGHTS
    except (OSError, ValidationError):
        log.warning("%s cannot be read, so bandits split evenly until the store answers", path)
        return NO_WEIGHTS
