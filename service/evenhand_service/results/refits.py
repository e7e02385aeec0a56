"""Whether a phase's live results are adjusted for the events that they count, for a reader that can wait."""

from evenhand_service.results.queries import Query
from evenhand_service.state.fits import FITS_WANTED, fitted_measures, read_fit
from evenhand_service.state.history_status import Heartbeat
from evenhand_service.state.partition_status import statuses
from evenhand_service.state.stores import Store

_NEARLY = 0.9
"""The share of the records that a fit must have, unless the reader allows no delay at all."""


class AwaitedFit:
    is_absent = False

    def __init__(self, store: Store, query: Query, heartbeat: Heartbeat) -> None:
        self._store, self.query, self._heartbeat = store, query, heartbeat
        self._measures, self._fitted = fitted_measures(query.spec), False

    def ask(self) -> None:
        if not self._fitted:
            self._store.put_note(FITS_WANTED, self.query.phase.key, b"1")

    def is_fresh(self, live: tuple[list[int], int], allowed_ms: int) -> bool:
        """`live` has the consumers' positions."""
        if not self._measures:
            return True
        if not (fit := read_fit(self._store, self.query.phase.key)):
            return False
        beat, positions = self._heartbeat, live[0]
        nearly = allowed_ms > 0 and sum(fit.positions) >= _NEARLY * sum(positions)
        follows = (
            fit.measures >= self._measures and fit.imports >= beat.imports and fit.erasures >= beat.erasures
        )
        self._fitted = follows and (nearly or fit.reaches(positions))
        found = statuses(self._store, len(positions)) if self._fitted and fit.changed_ms else []
        return self._fitted and all(each.fits_ms >= fit.changed_ms for each in found if each)
