"""The page of the events that are arriving."""

from fastapi import Response

from evenhand_service.api.dependencies import Worker
from evenhand_service.api.routes.config import Newest
from evenhand_service.dashboard.routes.common import authenticated_router, page
from evenhand_service.results.arriving_events import arriving_events
from evenhand_service.state.arriving_events import BINS, Span

router = authenticated_router()


@router.get("/events")
def events(worker: Worker, snapshot: Newest, span: Span = "1d") -> Response:
    found = arriving_events(worker.store, span, snapshot.version.version, polling=True)
    return page("events", found=found, spans=BINS)
