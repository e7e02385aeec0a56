"""Answers for the phases that only an import can change. The archive keeps them."""

import time
from dataclasses import replace

from evenhand.config.kinds import kind_of
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_service.history.answering.heartbeats import Heartbeats
from evenhand_service.history.answering.listings import Listings
from evenhand_service.history.answering.runners import Runner
from evenhand_service.history.answering.views import BACKGROUND_AGE_S, View, Views
from evenhand_service.history.stored_results import StoredResults, horizon_of
from evenhand_service.pipeline.archive.horizon import SETTLING_MS
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.results.assembly import completeness_of
from evenhand_service.results.queries import Query
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.history_answers import ANSWERS, SETTLED_ANSWERS, Answer, Part, encode
from evenhand_service.state.stores import Store

KEPT_S = 600.0
"""How long a copy stays in the store."""


class Settled:
    def __init__(
        self, store: Store, heartbeats: Heartbeats, stored: StoredResults, listings: Listings, views: Views
    ) -> None:
        self._store, self._heartbeats, self._stored = store, heartbeats, stored
        self._listings, self._views = listings, views
        self._copied_s: dict[str, float] = {}

    def settle(self, main: Query, runner: Runner, view: View) -> None:
        """Stores the phase's results, and takes its answers out of the store."""
        if view.snapshot.manifest.trimmed_before_ms > main.phase.started_ms:
            # Its stored results were deleted after its events. What remains of those would mislead.
            self._save(main, view.snapshot, {main.key: _empty(main, view.snapshot)})
        else:
            self._compute_all(main, runner, view.snapshot, _losses(view.completeness(main.phase)), None)
        for key in self._store.note_keys(ANSWERS):
            if key == main.key or key.startswith(f"{main.key}/"):
                self._store.drop_note(ANSWERS, key)

    def list_again(self, main: Query, runner: Runner) -> None:
        """Restores a digest that the store has lost. Stored results serve as they are, even if outdated."""
        if main.key in (answers := self._stored.load(main.phase)):
            self._listings.settle(main, answers)
        else:
            self.serve(main, runner)

    def serve(self, query: Query, runner: Runner | None) -> bool:
        """Copies an answer to the store, first computing what it needs. False if that takes a runner."""
        main, snapshot = Query(query.version, query.phase), self._views.snapshot(BACKGROUND_AGE_S)
        answers = self._stored.load(query.phase)
        first, answer = answers.get(main.key), answers.get(query.key)
        if answer and _events_are_whole(main, first, snapshot):
            answer = _without_unfinished(query, answer)
        outdated = first is not None and _is_outdated(main, first, snapshot)
        anew = outdated or main.lacks_main_part(first)
        update: dict[str, object] = {
            "fingerprint": query.fingerprint,
            "imports": len(snapshot.manifest.imports),
        }
        if anew or not query.is_answered(answer):
            if not _events_are_whole(main, first, snapshot):
                answer = answer or _empty(query, snapshot)
                update |= {"frozen": True, "outdated": outdated}
                if first is None and not query.single:
                    self._listings.settle(main, {main.key: answer.model_copy(update=update)})
            elif runner is None:
                if answer:
                    self._copy(query, answer)
                return False
            else:
                if anew:
                    losses = (first and first.completeness) or _archived_losses(main, snapshot)
                    answers = self._compute_all(main, runner, snapshot, losses, first)
                    answer = answers.get(query.key)
                if not (answer and query.is_answered(answer)):
                    answer = _completed(query, answer, runner, snapshot)
                    if not Query.is_ad_hoc(query.key):
                        self._save(main, snapshot, answers | {query.key: answer})
        assert answer is not None
        with self._heartbeats.writing(snapshot):
            self._copy(query, answer.model_copy(update=update))
        return True

    def evict(self) -> None:
        now_s = time.monotonic()
        keys = self._store.note_keys(SETTLED_ANSWERS)
        self._copied_s = {key: self._copied_s.get(key, now_s) for key in keys}
        for key in (each for each in keys if now_s > self._copied_s[each] + KEPT_S):
            self._store.drop_note(SETTLED_ANSWERS, key)

    def _copy(self, query: Query, answer: Answer) -> None:
        self._copied_s[query.key] = time.monotonic()
        self._store.put_note(SETTLED_ANSWERS, query.key, encode({query.key: answer}))

    def _compute_all(
        self, main: Query, runner: Runner, snapshot: Snapshot, losses: Completeness, earlier: Answer | None
    ) -> dict[str, Answer]:
        dimensions = main.version.config.dimensions if kind_of(main.phase.definition).uses_metrics else ()
        breakdowns = (Query(main.version, main.phase, by) for by in dimensions)
        queries = [*Query.standing(main.version, main.phase), *breakdowns]
        answers = {query.key: _completed(query, None, runner, snapshot) for query in queries}
        kept = {"completeness": losses, "monitor_state": earlier and earlier.monitor_state}
        answers[main.key] = answers[main.key].model_copy(update=kept)
        state = self._listings.settled_state(main, answers)
        answers[main.key] = answers[main.key].model_copy(update={"monitor_state": state})
        self._save(main, snapshot, answers)
        return answers

    def _save(self, main: Query, snapshot: Snapshot, answers: dict[str, Answer]) -> None:
        with self._heartbeats.writing(snapshot):
            self._stored.save(main.phase, answers)
        self._listings.settle(main, answers)


def _empty(query: Query, snapshot: Snapshot) -> Answer:
    manifest = snapshot.manifest
    return Answer(
        fingerprint=query.fingerprint,
        imports=len(manifest.imports),
        erasures=len(manifest.erasures),
        settled=True,
    )


def _completed(query: Query, answer: Answer | None, runner: Runner, snapshot: Snapshot) -> Answer:
    """A new metric adds a part to a phase's summary. Any other topic is computed whole."""
    if answer is None or query.single:
        answer, measures, whole = _empty(query, snapshot), query.all_measures, query.whole
    else:
        measures, whole = query.measures(query.lacking(answer)), False
    summary = runner.summarize(snapshot, query, measures, now_ms(), whole=whole)
    part = Part(summary=summary, measures=frozenset(measures), whole=whole, positions=(), as_of_ms=now_ms())
    return answer.model_copy(update={"parts": (part, *answer.parts)})


def _without_unfinished(query: Query, answer: Answer) -> Answer:
    """A metric with `grace` may be defined after a phase has settled. Until that is over, its sums age."""

    def lasts(part: Part) -> bool:
        measures = (each for key, each in query.all_measures.items() if key in part.measures)
        grace_ms = max((each.metric.grace_ms for each in measures), default=0)
        final = not grace_ms or part.as_of_ms >= (query.phase.ended_ms or 0) + grace_ms + SETTLING_MS
        return final or part.whole or now_ms() < part.as_of_ms + 1000 * KEPT_S

    return answer.model_copy(update={"parts": tuple(filter(lasts, answer.parts))})


def _is_outdated(main: Query, answer: Answer, snapshot: Snapshot) -> bool:
    since_ms, until_ms = horizon_of(main.phase, snapshot), (main.phase.ended_ms or 0) + main.spec.grace_ms
    later = snapshot.manifest.imports[answer.imports :]
    imported = any(each.records and each.last_ms >= since_ms and each.first_ms <= until_ms for each in later)
    return imported or answer.fingerprint != main.fingerprint


def _events_are_whole(main: Query, answer: Answer | None, snapshot: Snapshot) -> bool:
    """Whether the archive still has every event that the stored results were computed from."""
    if horizon_of(main.phase, snapshot) < snapshot.manifest.trimmed_before_ms:
        return False
    before = answer.completeness if answer else None
    return before is None or _archived_losses(main, snapshot).lost_events <= before.lost_events


def _archived_losses(main: Query, snapshot: Snapshot) -> Completeness:
    lost = completeness_of([None], [], snapshot.missing, main.phase, now_ms()).lost_events
    return Completeness(now_ms(), partitions=len(snapshot.positions), lost_events=lost)


def _losses(completeness: Completeness) -> Completeness:
    """Events that are on their way now are too late for the phase."""
    return replace(completeness, lag_events=0)
