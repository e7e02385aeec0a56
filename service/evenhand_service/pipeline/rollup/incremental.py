"""Incremental view maintenance: keeps the aggregates equal to a full recount, at the cost of the new events.

Most events only add to the totals of existing members. One that may change who is a member or since when, or
which duplicate wins, has its unit recomputed: its contribution under the old history is retracted, and that
under the new history is added. Config changes and closing windows recompute the units that they touch.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_starts
from evenhand_analysis.aggregates.measures import Total
from evenhand_analysis.aggregates.moments import AutomaticCap
from evenhand_service.pipeline.archive.predictions import Predictions
from evenhand_service.pipeline.rollup import clock_skew
from evenhand_service.pipeline.rollup.aggregates import Aggregates
from evenhand_service.pipeline.rollup.duplicate_event_ids import admit
from evenhand_service.pipeline.rollup.enrolment import enrol, enrolled_sooner
from evenhand_service.pipeline.rollup.event_index import EventIndex
from evenhand_service.pipeline.rollup.events import EXPOSURE, Events
from evenhand_service.pipeline.rollup.layout import NEVER, VIEW_BITS, Layout, PhaseCells, Scope
from evenhand_service.pipeline.rollup.unit_history import History, histories
from evenhand_service.pipeline.rollup.unit_state import UnitState
from evenhand_service.pipeline.rollup.units import BLOCK_EVENTS, Units

_HEAVY_EVENTS = 50_000
_HEAVY_EVENTS_PER_MS = 50
"""A refresh reads a unit's whole history, so units with very many events are limited to this rate."""
_GIANT_EVENTS = 500_000
"""Recomputing a unit with more would hold up everyone's results, so it waits for a background rebuild."""


class IncrementalView:
    def __init__(
        self,
        index: EventIndex,
        units: Units,
        layout: Layout,
        clock_ms: int,
        arrival: int,
        earlier: "IncrementalView | None" = None,
    ) -> None:
        """Compute the view from all the events in the index. It takes over an `earlier` view's fits."""
        self._index, self._units, self._arrival = index, units, arrival
        self.scope = Scope(layout, clock_ms)
        self.aggregates = Aggregates()
        self.aggregates.caps = earlier.aggregates.caps if earlier else {}
        self._unit_state: UnitState = earlier._unit_state if earlier else UnitState(layout)
        self._unknown_since_ms = np.zeros(0, dtype=np.int64)
        """By label, the earliest exposure that named it while no running phase had that arm."""
        self._next_closing_ms = NEVER
        self._heavy_due_ms = 0
        self._has_published: bool = bool(earlier and earlier._has_published)
        self.deferred = False
        """Whether some sums, such as a giant unit's, are out of date until the next rebuild."""
        self._recompute(np.flatnonzero(units["events"]), None, self.scope)
        for accumulator in self.aggregates.accumulators():
            accumulator.forget_peaks()

    def add(self, batch: Events) -> None:
        self._arrival = int(batch.arrival[0])
        layout, units = self.scope.layout, self._units
        admitted, superseded = admit(batch, self._index, layout.vocabulary)
        if not len(admitted):
            return
        batch = admitted.winners()
        unassigned = units["last_exposed"][batch.unit] < layout.assigned_since.max(initial=0)
        recomputed = np.zeros(units.size, dtype=bool)
        recomputed[superseded] = recomputed[batch.unit[(batch.type == EXPOSURE) & unassigned]] = True
        for part in batch.slices(BLOCK_EVENTS):
            members, _ = self._unit_state.members(_distinct(part.unit[~recomputed[part.unit]]), layout)
            part = part.where(~recomputed[part.unit])
            recomputed[enrolled_sooner(part, members)] = True
            recomputed[part.unit[clock_skew.early_with_request(part, members)]] = True
            if (early := units["early_request"][part.unit]).any():
                rows, _ = clock_skew.in_first_hour(part.where(early), members)
                recomputed[members.unit[rows]] = True
        for part in batch.where(~recomputed[batch.unit]).slices(BLOCK_EVENTS):
            self._extend(part)
        units.record(admitted)
        self._note_unknown_arms(batch, layout)
        self._recompute(np.flatnonzero(recomputed), self.scope, self.scope, admitted)
        self._index.append(admitted)

    def follow(self, layout: Layout) -> None:
        """Move on to a layout that has this one's phases, and no further measure for any of them."""
        old, units = self.scope.layout, self._units
        known = len(old.start)
        labels = np.arange(len(self._unknown_since_ms))
        named_ms = self._unknown_since_ms[(layout.cells_of(labels) >= 0) & (old.cells_of(labels) < 0)]
        touched = units["latest"] >= min([NEVER, *layout.start[known:], *named_ms])
        changed = np.setxor1d(layout.overridden, old.overridden)
        touched[changed[layout.running[changed & (1 << VIEW_BITS) - 1]] >> VIEW_BITS] = True
        touched[np.setxor1d(layout.excluded, old.excluded)] = True
        self._unit_state.define_totals(layout)
        new = self.scope._replace(layout=layout)
        self._recompute(np.flatnonzero(touched & (units["events"] > 0)), self.scope, new)
        self.scope = new
        if (ended := np.pad(old.running, (0, len(layout.start) - known)) & ~layout.running).any():
            self._unit_state.release(ended[layout.view_of_cell])

    def erase(self, units: Ints, until_ms: int) -> bool:
        """False if a giant unit among them is still in the sums."""
        recomputed = self._without_giants(units)
        self._recompute(recomputed, self.scope, None)
        self._index.erase(units, until_ms)
        self._unit_state.forget(recomputed)
        self._recompute(recomputed, None, self.scope)
        return len(recomputed) == len(units)

    def adjust(self, cells: PhaseCells, found: Predictions | None, caps: Mapping[str, AutomaticCap]) -> None:
        """Give a phase's members other covariates and caps, and sum their moments again from their totals."""
        layout, state = self.scope.layout, self._unit_state
        measures = [layout.measures[key] for key, each in cells.measures.items() if each.adjusted]
        self._has_published |= found is not None
        for measure in measures:
            self.aggregates.start_over(cells, measure, caps.get(measure.key))
        for everyone, stored_at in state.everyone(layout):
            own = np.flatnonzero((everyone.view >= cells.view) & (everyone.view < cells.views[-1]))
            members, places = everyone.take(own), stored_at[own]
            rows = found.rows_of(self._units["key"][members.unit]) if found else own
            for measure in measures:
                columns = found.covariates.get(measure.key) if found else None
                for index, total in enumerate(measure.published):
                    values = np.where(rows >= 0, columns[index][rows], 0) if columns else np.zeros(len(rows))
                    state.write(total, places, values)
                self.aggregates.add_moments(members, measure, partial(_read, state, places), self.scope)

    def refresh_due(self, now_ms: int) -> bool:
        return now_ms >= self._next_closing_ms or len(self._stale(now_ms)) > 0

    def refresh(self, now_ms: int) -> None:
        """Close the windows that have ended, and bring quantile metrics and interleaving up to date."""
        layout = self.scope.layout
        if now_ms >= self._next_closing_ms:
            later = Scope(layout, now_ms)
            self._recompute(self._closing(later), self.scope, later)
            self.scope = later
        stale = self._stale(now_ms)
        self._units["stale"][stale] = False
        units = self._without_giants(stale)
        sizes = self._units["events"][units]
        if heavy_events := int(sizes[sizes > _HEAVY_EVENTS].sum()):
            self._heavy_due_ms = now_ms + heavy_events // _HEAVY_EVENTS_PER_MS
        for block, _, history in histories(units, self._index, self._units, layout.vocabulary):
            members = clock_skew.with_first_requests(history, self._unit_state.members(block, layout)[0])
            self.aggregates.apply_refreshed(history, self._refreshed, members, self.scope, -1)
            self.aggregates.apply_refreshed(history, _everything, members, self.scope, 1)
            self._mark_refreshed(block)

    def _extend(self, events: Events) -> None:
        layout, units, state = self.scope.layout, self._units, self._unit_state
        members, places = state.members(_distinct(events.unit), layout)
        added = self.aggregates.apply_events(History(events), members, 1, whole=False)
        self.aggregates.grow_members(members, partial(_read, state, places), added, self.scope)
        state.add(places, added)
        self.aggregates.apply_traffic(events, units, layout, 1)
        observed = np.isin(events.type, list(layout.quantiles))
        units["stale"][events.unit[observed | (events.request != 0) & layout.interleaves.any()]] = True

    def _recompute(
        self, units: Ints, old: Scope | None, new: Scope | None, batch: Events | None = None
    ) -> None:
        """Retract sorted units under the scope `old`, and add them under `new` with their part of a batch."""
        vocabulary = self.scope.layout.vocabulary
        units = self._without_giants(units) if old else units
        for block, before, after in histories(units, self._index, self._units, vocabulary, batch):
            if old and before:
                self._apply(block, before, old, -1)
            if new:
                self._apply(block, after, new, 1)

    def _without_giants(self, units: Ints) -> Ints:
        giant = self._units["events"][units] > _GIANT_EVENTS
        self.deferred |= bool(giant.any())
        return units[~giant]

    def _apply(self, block: Ints, history: History, scope: Scope, sign: int) -> None:
        layout, units, aggregates = scope.layout, self._units, self.aggregates
        members = enrol(history, layout)
        totals = aggregates.apply_events(history, members, sign, whole=True)
        if self._has_published:
            totals |= self._unit_state.published(block, members)
        aggregates.apply_members(members, totals, scope, sign)
        aggregates.apply_refreshed(
            history, _everything if sign > 0 else self._refreshed, members, scope, sign
        )
        units["last_exposed"][block] = 0
        for events in history:
            units.note_exposures(events)
        units["early_request"][block] = False
        for events in history:
            aggregates.apply_traffic(events, units, layout, sign)
            if sign > 0:
                units["early_request"][events.unit[clock_skew.early_with_request(events, members)]] = True
                self._note_unknown_arms(events, layout)
        if sign > 0:
            self._unit_state.replace(block, members, totals)
            self._mark_refreshed(block)
            self._watch_windows(members.since, scope)

    def _note_unknown_arms(self, events: Events, layout: Layout) -> None:
        if len(unknown := np.flatnonzero(layout.cells_of(events.labels.items) < 0)):
            unseen = len(layout.vocabulary.labels.names) - len(self._unknown_since_ms)
            self._unknown_since_ms = np.append(self._unknown_since_ms, np.full(unseen, NEVER))
            times = events.time[events.labels.owners[unknown]]
            np.minimum.at(self._unknown_since_ms, events.labels.items[unknown], times)

    def _refreshed(self, events: Events) -> Flags:
        return events.arrival <= self._units["refreshed_batch"][events.unit]

    def _mark_refreshed(self, units: Ints) -> None:
        self._units["refreshed_batch"][units] = self._arrival
        self._units["stale"][units] = False

    def _stale(self, now_ms: int) -> Ints:
        units = np.flatnonzero(self._units["stale"])
        return units if now_ms >= self._heavy_due_ms else units[self._units["events"][units] <= _HEAVY_EVENTS]

    def _closing(self, later: Scope) -> Ints:
        """The units with a window that is open now and closed in `later`."""
        found: list[Ints] = [np.zeros(0, dtype=np.int64)]
        self._next_closing_ms = NEVER
        for members, _ in self._unit_state.everyone(later.layout):
            for end_ms in later.layout.window_ends_ms:
                closings = members.since + end_ms
                found.append(members.unit[(closings > self.scope.clock_ms) & (closings <= later.clock_ms)])
            self._watch_windows(members.since, later)
        return np.unique(np.concatenate(found))

    def _watch_windows(self, since: Ints, scope: Scope) -> None:
        for end_ms in scope.layout.window_ends_ms:
            closings = since + end_ms
            soonest = closings[closings > scope.clock_ms].min(initial=NEVER)
            self._next_closing_ms = min(self._next_closing_ms, int(soonest))


def _read(state: UnitState, places: Ints, total: Total, rows: Ints) -> Floats:
    return state.read(total, places[rows])


def _everything(events: Events) -> Flags:
    return np.ones(len(events), dtype=bool)


def _distinct(sorted_units: Ints) -> Ints:
    return sorted_units[run_starts(sorted_units)]
