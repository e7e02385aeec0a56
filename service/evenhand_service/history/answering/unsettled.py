"""Answers for the phases that can still get events. They are kept in the store alone."""

import time
from collections.abc import Sequence

from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_service.history.answering.heartbeats import Heartbeats
from evenhand_service.history.answering.listings import Listings
from evenhand_service.history.answering.runners import Runner
from evenhand_service.history.answering.views import View
from evenhand_service.history.stored_results import StoredResults
from evenhand_service.results.queries import Query
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.history_answers import ANSWERS, Answer, Part, encode
from evenhand_service.state.stores import Store

_KEPT_S = 3600.0
_CLOSING_MS = 500
"""A windowed metric is computed again once the consumers have read this much further."""


class Unsettled:
    def __init__(
        self,
        store: Store,
        config_sync: ConfigSync,
        heartbeats: Heartbeats,
        stored: StoredResults,
        listings: Listings,
    ) -> None:
        self._config_sync = config_sync
        self._seen_s: dict[str, float] = {}
        self._store, self._heartbeats, self._stored, self._listings = store, heartbeats, stored, listings

    def read(self, query: Query) -> Answer | None:
        return query.answer_in(self._store.note(ANSWERS, query.key), self._heartbeats.last)

    def update(
        self, query: Query, runner: Runner, view: View, *, refresh: bool, only: Sequence[str] = ()
    ) -> None:
        """Computes what the answer lacks, or `only` those metrics.

        With `refresh`, it computes all of it if anything has changed.
        """
        answer, manifest = self.read(query), view.snapshot.manifest
        completeness = view.completeness(query.phase)
        as_of_ms = completeness.as_of_ms or 0
        self._seen_s.pop(query.key, None)
        basis = Answer(
            fingerprint=query.fingerprint,
            imports=len(manifest.imports),
            erasures=len(manifest.erasures),
            missing_records=sum(each.records for each in view.snapshot.missing),
        )
        stale = answer is None or not _same_archive(answer, basis)
        stale |= any(
            not part.reaches(view.positions) or (query.ages and part.as_of_ms < as_of_ms - _CLOSING_MS)
            for part in query.used_parts(answer)
        )
        lacking = query.lacking(answer)
        entire = query.lacks_main_part(answer) or bool(query.single and lacking) or (refresh and stale)
        if entire or lacking:
            whole = entire and query.whole
            measures = query.all_measures if entire and not only else query.measures(only or lacking)
            summary = runner.summarize(view.snapshot, query, measures, as_of_ms, whole=whole)
            part = Part(
                summary=summary,
                measures=frozenset(measures),
                whole=whole,
                positions=view.positions,
                as_of_ms=as_of_ms,
            )
            with self._heartbeats.writing(view.snapshot):
                # The config may have changed meanwhile, and another runner may have answered for the new one.
                query = Query.named(self._config_sync.current or query.version, query.key) or query
                if query.fingerprint != basis.fingerprint or self._stored.has(query.phase):
                    return
                answer = _merged(query, self.read(query), basis, part, entire=entire)
                self._store.put_note(ANSWERS, query.key, encode({query.key: answer}))
        if query.phase.ended_ms is not None and query.topic in ("metrics", "trend"):
            self._list(Query(query.version, query.phase), completeness)

    def evict(self) -> None:
        """Answers that only a reader asks for would otherwise stay for as long as their phase runs."""
        now_s = time.monotonic()
        keys = list(filter(Query.is_ad_hoc, self._store.note_keys(ANSWERS)))
        self._seen_s = {key: self._seen_s.get(key, now_s) for key in keys}
        for key in (each for each in keys if now_s > self._seen_s.get(each, now_s) + _KEPT_S):
            self._store.drop_note(ANSWERS, key)

    def _list(self, query: Query, completeness: Completeness) -> None:
        if answer := self.read(query):
            trend = self._store.note(ANSWERS, Query(query.version, query.phase, topic="trend").key)
            losses = completeness.lost_events, completeness.unlogged_exposures, completeness.dropped_events
            self._listings.update(query, answer, (losses, self._heartbeats.generation, hash(trend)))


def _same_archive(one: Answer, other: Answer) -> bool:
    """Whether no events have come or gone between them, other than through the consumers."""
    return (one.imports, one.erasures, one.missing_records) == (
        other.imports,
        other.erasures,
        other.missing_records,
    )


def _merged(query: Query, current: Answer | None, basis: Answer, part: Part, *, entire: bool) -> Answer:
    """Another runner may have stored a newer part, or another metric's, while this one was computed."""
    if current is None or (entire and not _same_archive(current, basis)):
        return basis.model_copy(update={"parts": (part,)})
    parts = sorted([part, *current.parts], key=lambda each: (-sum(each.positions), -each.as_of_ms))
    if query.single:
        parts = [max(parts, key=lambda each: each.measures >= query.all_measures.keys())]
    used = query.used_parts(current.model_copy(update={"parts": tuple(parts)}))
    return current.model_copy(update={"parts": tuple(p for p in parts if any(p is each for each in used))})
