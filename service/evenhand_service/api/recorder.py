"""Writes the handlers' records to the journal, updates the counters, and handles a full journal."""

from collections.abc import Sequence

from evenhand_service.api import counters as cells
from evenhand_service.api.counters import Counters
from evenhand_service.api.errors import RETRY_SOON, HttpProblem
from evenhand_service.api.handlers import Answer, FastRoute
from evenhand_service.pipeline.journal.writer import Journal, JournalFull
from evenhand_service.runtime.threads import RetryLog


class Recorder:
    def __init__(self, journal: Journal, counters: Counters) -> None:
        self._journal = journal
        self._cells = counters.own
        self._retry_log = RetryLog("Writing the journal")

    def append(self, hashes: Sequence[int], bodies: Sequence[bytes]) -> JournalFull | None:
        """Write the records of any number of answers, all or none. Then call `count` for each."""
        if not bodies:
            return None
        try:
            self._journal.append(hashes, bodies)
        except JournalFull as failure:
            self._retry_log.failed(failure)
            return failure
        self._retry_log.succeeded()
        self._cells[cells.RECORDS_JOURNALLED] += len(bodies)
        return None

    def count(self, route: FastRoute, answer: Answer, failure: JournalFull | None) -> HttpProblem | None:
        """Count the answer, and return the problem to send in its place, if any."""
        if failure is not None and answer.bodies:
            if route.needs_journal:
                self._cells[cells.EVENTS_REFUSED] += answer.size
                detail = f"No event was taken, because {failure}. Send them again shortly."
                return HttpProblem(503, "journal_full", detail, headers=RETRY_SOON)
            self._cells[cells.EXPOSURES_UNLOGGED] += len(answer.bodies)
            self._journal.count_unlogged(len(answer.bodies))
        if (dropped := answer.dropped) is not None:
            self._cells[cells.EVENTS_DROPPED] += self._journal.loss_log.count_dropped(
                self._journal.source, dropped.events, dropped.losses, dropped.config_ms
            )
        self._cells[route.counter] += answer.size
        return None
