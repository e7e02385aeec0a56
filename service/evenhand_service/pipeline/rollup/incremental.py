"""Incremental view maintenance: keeps the aggregates equal to a full recount, at the cost of the new events.

Most events only add to the totals of existing members. One that may change who is a member or since when, or
which duplicate wins, has its unit recomputed: its contribution under the old history is retracted, and that
under the new history is added. Config changes and closing windows recompute the units that they touch.
"""

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Ints, run_starts
from evenhand_service.pipeline.rollup import clock_skew
from evenhand_service.pipeline.rollup.aggregates import Aggregates
from evenhand_service.pipeline.rollup.duplicate_event_ids import admit, deduplicate
from evenhand_service.pipeline.rollup.enrolment import enrol, enrolled_sooner
from evenhand_service.pipeline.rollup.event_index import EventIndex
from evenhand_service.pipeline.rollup.events import EXPOSURE, Events
from evenhand_service.pipeline.rollup.layout import NEVER, VIEW_BITS, Layout, Scope
from evenhand_service.pipeline.rollup.unit_state import UnitState
from evenhand_service.pipeline.rollup.units import BLOCK_EVENTS, Units

_HEAVY_EVENTS = 50_000
_HEAVY_EVENTS_PER_MS = 50
"""A refresh reads a unit's whole history, so units with very many events are limited to this rate."""


class IncrementalView:
    def __init__(
        self, history: EventIndex, units: Units, layout: Layout, clock_ms: int, arrival: int
    ) -> None:
        """Compute the view from the whole history."""
        self._history, self._units, self._arrival = history, units, arrival
        self.scope = layout.running(clock_ms)
        self.aggregates = Aggregates()
        self._unit_state = UnitState(self.scope)
        self._next_closing_ms = NEVER
        self._heavy_due_ms = 0
        self._recompute(np.flatnonzero(units["events"]), [], [self.scope, layout.ended(layout.end != NEVER)])
        for accumulator in self.aggregates.accumulators():
            accumulator.forget_peaks()

    def add(self, batch: Events) -> None:
        self._arrival = int(batch.arrival[0])
        batch, superseded = admit(batch, self._history, self.scope.layout.vocabulary)
        if not len(batch):
            return
        layout, units = self.scope.layout, self._units
        newly_assigned = batch.unit[(batch.type == EXPOSURE) & ~units["assigned"][batch.unit]]
        recomputed = np.zeros(units.size, dtype=bool)
        recomputed[superseded] = recomputed[newly_assigned] = True
        for part in batch.slices(BLOCK_EVENTS):
            members, _ = self._unit_state.members(_distinct(part.unit[~recomputed[part.unit]]), self.scope)
            part = part.where(~recomputed[part.unit])
            recomputed[enrolled_sooner(part, members, self.scope)] = True
            recomputed[clock_skew.early_with_request(part, members)] = True
            if (early := units["early_request"][part.unit]).any():
                rows, _ = clock_skew.in_first_hour(part.where(early), members, self.scope)
                recomputed[members.unit[rows]] = True
        for part in batch.where(~recomputed[batch.unit]).slices(BLOCK_EVENTS):
            self._extend(part)
        units.record(batch)
        self._flag_unknown_arms(batch, layout)
        ended = layout.ended(layout.end > batch.time.min())
        if ended.views.any():
            late = batch.unit[batch.time < layout.end[ended.views].max()]
            self._recompute(_distinct(late), [ended], [ended], batch)
        self._recompute(np.flatnonzero(recomputed), [self.scope], [self.scope], batch)
        self._history.append(batch)

    def follow(self, layout: Layout) -> None:
        """Move on to a layout that extends the current one."""
        old, units = self.scope, self._units
        known = len(old.views)
        was_over = np.append(~old.views, np.zeros(len(layout.end) - known, dtype=bool))
        new, ended = layout.running(old.clock_ms), layout.ended(~was_over)
        touched = units["unknown_arm"].copy()
        touched |= units["latest"] >= min([NEVER, *layout.start[known:], *layout.end[ended.views]])
        touched[np.setxor1d(layout.overridden, old.layout.overridden) >> VIEW_BITS] = True
        excluded = np.setxor1d(layout.excluded, old.layout.excluded)
        touched[excluded] = True
        self._recompute(excluded, [old.layout.ended(~old.views)], [layout.ended(was_over)])
        self._unit_state.define_totals(new)
        if ended.views.any():
            touched |= units["stale"]
            touched[self._closing(layout.running(NEVER), ended.views)] = True
        self._recompute(np.flatnonzero(touched & (units["events"] > 0)), [old], [new, ended])
        self.scope = new
        if ended.views.any():
            self._unit_state.release(new)

    def refresh_due(self, now_ms: int) -> bool:
        return now_ms >= self._next_closing_ms or len(self._stale(now_ms)) > 0

    def refresh(self, now_ms: int) -> None:
        """Close the windows that have ended, and bring quantile metrics and interleaving up to date."""
        if now_ms >= self._next_closing_ms:
            later = self.scope.layout.running(now_ms)
            self._recompute(self._closing(later, later.views), [self.scope], [later])
            self.scope = later
        units = self._stale(now_ms)
        sizes = self._units["events"][units]
        if heavy_events := int(sizes[sizes > _HEAVY_EVENTS].sum()):
            self._heavy_due_ms = now_ms + heavy_events // _HEAVY_EVENTS_PER_MS
        for block in self._units.blocks(units):
            events = deduplicate(self._history.of_units(block), self.scope.layout.vocabulary)
            members, _ = self._unit_state.members(block, self.scope)
            members = clock_skew.with_first_requests(events, members, self.scope)
            self.aggregates.apply_refreshed(events, self._refreshed(events), members, self.scope, -1)
            self.aggregates.apply_refreshed(events, np.ones(len(events), bool), members, self.scope, 1)
            self._mark_refreshed(block)

    def _extend(self, events: Events) -> None:
        scope, units, state = self.scope, self._units, self._unit_state
        members, places = state.members(_distinct(events.unit), scope)
        added = self.aggregates.apply_events(events, members, scope, 1, whole=False)
        self.aggregates.grow_members(members, lambda total, at: state.read(total, places[at]), added, scope)
        state.add(places, added)
        unit = events.unit
        assigned_at = np.where(units["assigned"][unit], 0, NEVER)
        self.aggregates.apply_traffic(events, units["unit_type"][unit], assigned_at, scope, 1)
        observed = np.isin(events.type, list(scope.quantiles))
        units["stale"][unit[observed | (events.request != 0) & scope.interleaves]] = True

    def _recompute(
        self, units: Ints, old: list[Scope], new: list[Scope], batch: Events | None = None
    ) -> None:
        """Retract sorted units from the scopes `old`, and add them to `new` with their part of a batch."""
        vocabulary = self.scope.layout.vocabulary
        for block in self._units.blocks(units):
            events = self._history.of_units(block)
            for scope in old if len(events) else []:
                self._apply(block, deduplicate(events, vocabulary), scope, -1)
            if batch is not None:
                has_history = len(events) > 0
                # In two steps, so that the old copy is freed before sorting makes a third.
                events = Events.concatenate([events, batch.where(np.isin(batch.unit, block))])
                events = events.sorted() if has_history else events
            events = deduplicate(events, vocabulary)
            for scope in new:
                self._apply(block, events, scope, 1)

    def _apply(self, units: Ints, events: Events, scope: Scope, sign: int) -> None:
        if not (scope.live or scope.views.any()):
            return
        members = enrol(events, scope)
        totals = self.aggregates.apply_events(events, members, scope, sign, whole=True)
        self.aggregates.apply_members(members, totals, scope, sign)
        included = self._refreshed(events) if scope.live and sign < 0 else np.ones(len(events), bool)
        self.aggregates.apply_refreshed(events, included, members, scope, sign)
        index, exposures = np.searchsorted(units, events.unit), events.type == EXPOSURE
        assigned_at = np.full(len(units), NEVER)
        np.minimum.at(assigned_at, index[exposures], events.time[exposures])
        unit_types = self._units["unit_type"][events.unit]
        self.aggregates.apply_traffic(events, unit_types, assigned_at[index], scope, sign)
        if scope.live and sign > 0:
            self._unit_state.replace(units, members, totals)
            self._units["assigned"][units] = assigned_at != NEVER
            self._units["unknown_arm"][units] = False
            self._units["early_request"][units] = False
            self._units["early_request"][clock_skew.early_with_request(events, members)] = True
            self._flag_unknown_arms(events, scope.layout)
            self._mark_refreshed(units)
            self._watch_windows(members.since, scope)

    def _flag_unknown_arms(self, events: Events, layout: Layout) -> None:
        if not (known := layout.knows(events.labels.items)).all():
            self._units["unknown_arm"][events.unit[events.labels.owners[~known]]] = True

    def _refreshed(self, events: Events) -> Flags:
        return events.arrival <= self._units["refreshed_batch"][events.unit]

    def _mark_refreshed(self, units: Ints) -> None:
        self._units["refreshed_batch"][units] = self._arrival
        self._units["stale"][units] = False

    def _stale(self, now_ms: int) -> Ints:
        units = np.flatnonzero(self._units["stale"])
        return units if now_ms >= self._heavy_due_ms else units[self._units["events"][units] <= _HEAVY_EVENTS]

    def _closing(self, later: Scope, views: Flags) -> Ints:
        """The units with a window, in these views, that is closed now or in `later` but not in both."""
        found = [np.zeros(0, dtype=np.int64)]
        if self.scope.window_ends_ms:
            if later.clock_ms != NEVER:
                self._next_closing_ms = NEVER
            for members, _ in self._unit_state.everyone(self.scope):
                for end_ms in self.scope.window_ends_ms:
                    now, then = (s.closed(members.since, members.view, end_ms) for s in (self.scope, later))
                    found.append(members.unit[(now != then) & views[members.view]])
                self._watch_windows(members.since, later)
        return np.unique(np.concatenate(found))

    def _watch_windows(self, since: Ints, scope: Scope) -> None:
        for end_ms in scope.window_ends_ms:
            closings = since + end_ms
            soonest = closings[closings > scope.clock_ms].min(initial=NEVER)
            self._next_closing_ms = min(self._next_closing_ms, int(soonest))


def _distinct(sorted_units: Ints) -> Ints:
    return sorted_units[run_starts(sorted_units)]
