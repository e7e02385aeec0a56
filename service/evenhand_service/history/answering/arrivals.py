"""The task that answers requests for the listing of arriving events."""

from collections.abc import Callable
from functools import partial

from evenhand_service.history.answering.engines import OnDemand
from evenhand_service.history.answering.heartbeats import Heartbeats
from evenhand_service.history.answering.views import Views
from evenhand_service.history.arriving_events import arriving_events
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.arriving_events import BINS, LISTINGS, REQUESTS, Span, Stored
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import Store


class Arrivals:
    def __init__(
        self,
        store: Store,
        config_sync: ConfigSync,
        views: Views,
        heartbeats: Heartbeats,
        on_demand: OnDemand,
        attempt: Callable[[str, Callable[[], None]], bool],
    ) -> None:
        self._store, self._config_sync, self._views = store, config_sync, views
        self._heartbeats, self._on_demand, self._attempt = heartbeats, on_demand, attempt

    def step(self) -> None:
        self._on_demand.rest()
        if not self._heartbeats.last.time_ms:
            return
        wanted = self._store.note_keys(REQUESTS)
        for span in filter(wanted.__contains__, BINS):
            if self._attempt(f"{REQUESTS}/{span}", partial(self._compute, span)):
                self._store.drop_note(REQUESTS, span)

    def _compute(self, span: Span) -> None:
        if (version := self._config_sync.refresh()) is None:
            return
        view = self._views.current()
        with self._heartbeats.reading(view.snapshot), self._on_demand.engine() as engine:
            listing = arriving_events(engine, view.snapshot, version, span, now_ms(), view.as_of_ms(None))
        stored = Stored(erasures=len(view.snapshot.manifest.erasures), listing=listing)
        with self._heartbeats.writing(view.snapshot):
            self._store.put_note(LISTINGS, span, stored.model_dump_json().encode())
